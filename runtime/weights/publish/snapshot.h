// A publisher's copy of its shards, in the library's own memory.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "runtime/weights/delta/snapshot_delta.h"

namespace tensorferry {

// One snapshot's memory, with a block for each device. A later snapshot may reuse it.
struct SnapshotMemory {
  struct Block {
    Gpu* gpu;        // Null for host memory.
    Gpu* registrar;  // For pinned host memory, the GPU that allocates it.
    uint64_t size = 0;
    GpuBuffer buffer = {};
  };

  // Before it is written again: drops `contents`, and waits for the comparisons that hold them.
  absl::Status Vacate(const WaitLimit& wait_limit);
  void SetContents(std::shared_ptr<const std::vector<LocalShard>> shards);

  std::vector<Block> blocks;
  GpuEvents copies;  // The memory is filled once these events have passed.
  std::shared_ptr<SnapshotContents> contents = {};
  std::shared_ptr<std::atomic<bool>> has_contents = {};  // Until their last holder lets go.
};

struct SnapshotOptions {
  std::optional<DType> dtype;
  std::optional<Gpu*> device;  // Null for the host.
  bool allow_staging;
  void* stream;
  bool delta;  // Whether it may be compared with the snapshots before and after it.
};

// Lays a snapshot out and takes it, on the publisher's thread and without the engine lock.
class SnapshotWriter {
 public:
  // The shards must outlive it.
  SnapshotWriter(const std::vector<LocalShard>& shards, const SnapshotOptions& options);

  // Whether `memory` is idle, and large enough without wasting more than half.
  bool Fits(const SnapshotMemory& memory) const;
  absl::StatusOr<std::shared_ptr<SnapshotMemory>> Allocate() const;
  // Returns the copied shards. Copies from a GPU may still be queued; see `memory->copies`.
  // `earlier_work` is what was on the caller's stream.
  absl::StatusOr<std::vector<LocalShard>> Write(const std::shared_ptr<SnapshotMemory>& memory,
                                                const GpuEvents& earlier_work,
                                                const WaitLimit& wait_limit) const;

 private:
  struct Slot {
    size_t block;
    uint64_t offset;
  };

  DType DTypeOf(const LocalShard& shard) const;
  absl::Status CopyFromHost(const LocalShard& from, const LocalShard& to,
                            const WaitLimit& wait_limit) const;

  const std::vector<LocalShard>& shards_;
  const SnapshotOptions options_;
  std::vector<SnapshotMemory::Block> blocks_;  // Without their buffers.
  std::vector<Slot> slots_;                    // By shard; only for the first of a tie.
  uint64_t size_ = 0;
};

}  // namespace tensorferry
