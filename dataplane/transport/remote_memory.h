// What a transport offers whose receiver can read the sender's memory without the sender's CPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "devices/gpu.h"
#include "tensor/strided.h"

namespace tensorferry {

// A range that the transport can reach for as long as this lives.
struct MemoryRegion {
  virtual ~MemoryRegion() = default;

  bool Contains(const std::byte* address) const {
    return range.data() <= address && address < range.data() + range.size();
  }
  // The start of `bytes`, up to this range's end.
  MutableBytes Clip(MutableBytes bytes) const {
    return bytes.first(std::min<size_t>(bytes.size(), range.data() + range.size() - bytes.data()));
  }

  MutableBytes range;
  Gpu* gpu = nullptr;
  std::string key;  // Lets a peer read it.
};

// A piece of a peer's pinned range.
struct RemoteBytes {
  uint64_t address = 0;
  std::string_view key;
};

class MemoryRegistrar {
 public:
  virtual ~MemoryRegistrar() = default;
  // A range that contains `wanted`. Any thread may call it, and drop the result.
  virtual absl::StatusOr<std::shared_ptr<MemoryRegion>> Pin(MutableBytes wanted) = 0;
  // Likewise, for a part of a shareable allocation.
  virtual absl::StatusOr<std::shared_ptr<MemoryRegion>> PinOnGpu(Gpu& gpu,
                                                                 const GpuAllocation& allocation,
                                                                 MutableBytes wanted) = 0;
  // The most that a transfer should pin at once.
  virtual size_t largest_pin() const = 0;
  // Whether the process may pin only so much in all.
  virtual bool limited() const { return false; }
};

// Used under the engine's lock.
class RemoteReader {
 public:
  virtual ~RemoteReader() = default;
  virtual MemoryRegistrar& registrar() = 0;
  // Calls `done` once, maybe at once, when `to` is no longer written. If the read failed, so has
  // the connection.
  virtual void Fetch(const RemoteBytes& from, MutableBytes to, std::shared_ptr<MemoryRegion> pinned,
                     std::function<void()> done) = 0;
};

}  // namespace tensorferry
