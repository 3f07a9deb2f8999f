#pragma once

#include <memory>
#include <set>
#include <vector>

#include "absl/status/statusor.h"

#include "dataplane/transport/remote_memory.h"
#include "dataplane/wire/payload.h"

namespace tensorferry {

// Shorter runs of host memory are packed together rather than moved one by one.
inline constexpr size_t kMinDirectRun = 4 << 10;
// Likewise on a GPU, where a kernel packs faster than a card starts reads.
inline constexpr size_t kMinDirectGpuRun = 32 << 10;
// Registering more at once would hold up other transfers for too long.
inline constexpr size_t kMaxRegionSize = 64 << 20;

// The part of `extent` that lies in the same aligned cell as `address`. Regions that are cut at
// such fixed boundaries seldom overlap, and UCX registers the union of any that do all over again.
MutableBytes CellOf(MutableBytes extent, const std::byte* address, size_t cell_size);

// Registers one message's memory as its transfer reaches it. Tensors that lie close together, such
// as views of one allocation, are registered as one. A Chunker or a DestinationWriter owns it.
class PayloadRegions {
 public:
  using Regions = std::vector<std::shared_ptr<MemoryRegion>>;

  explicit PayloadRegions(const Payload& payload) : payload_(payload) {}

  struct Entry {
    const std::byte* begin;
    const std::byte* end;
    const MemoryRegion* region;
    uint32_t index;  // In held().
  };

  // A region that contains the start of `run`, which is one of the payload's. `gpu` is null for
  // host memory. The entry is valid until the next call. If it is null, failure() says why.
  const Entry* At(MemoryRegistrar& registrar, Gpu* gpu, MutableBytes run) {
    if (last_ != nullptr && last_->begin <= run.data() && run.data() < last_->end) return last_;
    return last_ = Find(registrar, gpu, run);
  }
  const absl::Status& failure() const { return failure_; }
  const Regions& held() const { return held_; }
  size_t held_bytes() const { return held_bytes_; }
  // Whether a registration since TakeHeld was so slow that other transfers should have a turn.
  bool was_slow() const { return was_slow_; }
  // Hands the regions over. It keeps a share of the newest, where the next bytes probably are.
  Regions TakeHeld();
  // For another registrar.
  void Clear();

 private:
  const Entry* Find(MemoryRegistrar& registrar, Gpu* gpu, MutableBytes run);
  const Entry* Add(MemoryRegistrar& registrar, Gpu* gpu, MutableBytes run);
  const Entry* Hold(std::shared_ptr<MemoryRegion> region);
  absl::StatusOr<std::shared_ptr<MemoryRegion>> OnHost(MemoryRegistrar& registrar,
                                                       MutableBytes run);
  absl::StatusOr<std::shared_ptr<MemoryRegion>> OnGpu(MemoryRegistrar& registrar, Gpu& gpu,
                                                      MutableBytes run);
  void MergeHostExtents();
  // The part of `extent` to register for the start of `run`.
  MutableBytes PieceFor(const MemoryRegistrar& registrar, MutableBytes extent, MutableBytes run);

  const Payload& payload_;
  Regions held_;
  std::vector<Entry> by_address_;
  const Entry* last_ = nullptr;
  absl::Status failure_;
  size_t held_bytes_ = 0;
  bool was_slow_ = false;
  std::vector<MutableBytes> extents_;   // In order of address.
  std::set<const std::byte*> visited_;  // The starts of the extents' pieces.
  std::set<const std::byte*> refused_pieces_;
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
