#pragma once

#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "absl/status/statusor.h"

#include "dataplane/transport/remote_memory.h"
#include "dataplane/wire/payload.h"

namespace tensorferry {

// Shorter runs of memory are packed together rather than moved one by one.
inline constexpr size_t kShortestDirectRun = 32 << 10;

// Pins one message's memory as the transfer reaches it. Tensors that lie close together, such as
// views of one allocation, are pinned as one.
class PayloadRegions {
 public:
  PayloadRegions(MemoryRegistrar& registrar, const Payload& payload);

  // A range that contains the start of `run`, which is one of the payload's.
  absl::StatusOr<std::shared_ptr<MemoryRegion>> At(MutableBytes run);
  absl::StatusOr<std::shared_ptr<MemoryRegion>> OnGpuAt(Gpu& gpu, MutableBytes run);

 private:
  absl::StatusOr<std::shared_ptr<MemoryRegion>> PinIn(
      MutableBytes region, MutableBytes run,
      const std::function<absl::StatusOr<std::shared_ptr<MemoryRegion>>(MutableBytes)>& pin);

  MemoryRegistrar& registrar_;
  std::vector<MutableBytes> regions_;   // In order of address.
  std::set<const std::byte*> visited_;  // The starts of the regions' pieces.
  std::shared_ptr<MemoryRegion> last_;
  // Trying again for each chunk of that allocation would be slow.
  uint64_t refused_id_ = 0;
  absl::Status refusal_;
};

// The shareable allocation that holds `address`, or why there is none.
absl::StatusOr<GpuAllocation> ShareableAt(const Gpu& gpu, const void* address);

// For a staging buffer on the GPU.
absl::StatusOr<std::shared_ptr<MemoryRegion>> PinStage(MemoryRegistrar& registrar, Gpu& gpu,
                                                       MutableBytes stage);

}  // namespace tensorferry
