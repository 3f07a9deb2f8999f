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
inline constexpr size_t kMinDirectRun = 32 << 10;

// Registers one message's memory as its transfer reaches it. Tensors that lie close together, such
// as views of one allocation, are registered as one. A Chunker or a DestinationWriter owns it.
class PayloadRegions {
 public:
  explicit PayloadRegions(const Payload& payload) : payload_(payload) {}

  // A region that contains the start of `run`, which is one of the payload's. All host memory must
  // go to one registrar, and all GPU memory to one.
  absl::StatusOr<std::shared_ptr<MemoryRegion>> At(MemoryRegistrar& registrar, MutableBytes run);
  absl::StatusOr<std::shared_ptr<MemoryRegion>> OnGpuAt(MemoryRegistrar& registrar, Gpu& gpu,
                                                        MutableBytes run);

 private:
  void MergeHostExtents();
  // Registers the piece of `extent`, of at most `most` bytes, in which `run` starts.
  absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterWithin(
      MutableBytes extent, MutableBytes run, size_t most,
      const std::function<absl::StatusOr<std::shared_ptr<MemoryRegion>>(MutableBytes)>&
          register_range);

  const Payload& payload_;
  std::vector<MutableBytes> extents_;   // In order of address.
  std::set<const std::byte*> visited_;  // The starts of the extents' pieces.
  std::shared_ptr<MemoryRegion> last_;
  // The GPU allocation that last failed. Trying again for each of its chunks would be slow.
  uint64_t refused_id_ = 0;
  absl::Status refusal_;
};

// The shareable allocation that holds `address`, or why there is none.
absl::StatusOr<GpuAllocation> ShareableAt(const Gpu& gpu, const void* address);

// For a staging buffer on the GPU.
absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterStage(MemoryRegistrar& registrar, Gpu& gpu,
                                                            MutableBytes stage);

}  // namespace tensorferry
