#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "devices/gpu.h"

namespace tensorferry {

// Tells whether GPU memory that is served for a long time has been freed or unmapped since. The
// driver cannot see a free into a program's own cache. Immutable, so any thread may call it.
class AllocationCheck {
 public:
  // With a null GPU, the check always passes.
  AllocationCheck(const Gpu* gpu, Bytes extent) : gpu_(gpu), extent_(extent), ids_(ListIds()) {}

  // `name` is the tensor's, and may be empty.
  absl::Status Check(std::string_view name) const;

 private:
  std::vector<uint64_t> ListIds() const;

  const Gpu* gpu_;
  Bytes extent_;
  std::vector<uint64_t> ids_;
};

// The tensor's name may be empty.
absl::Status GpuMemoryIsGone(std::string_view name);

}  // namespace tensorferry
