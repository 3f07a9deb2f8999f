#pragma once

#include <memory>
#include <span>
#include <vector>

#include "devices/allocation_check.h"
#include "runtime/weights/fetch/fetched_memory.h"
#include "runtime/weights/member_context.h"

namespace tensorferry {

// All that it takes to turn a caller's tensors into a version without any peer. A Prefetching fills
// it. After that, one thread at a time may call it.
struct PendingUpdate {
  // A box of a target, and the changes to it. Its `checksums` are those from before.
  struct Part {
    uint32_t target;
    Patch patch;
  };
  // Whole bytes, which are written after the patches.
  struct Staged {
    uint32_t target;
    Box box;
    TensorView bytes;
  };

  // What the parts' memory holds now. A prefetch gives no threads, since the program is running.
  absl::StatusOr<std::vector<std::vector<uint64_t>>> ChecksumsOf(
      std::span<const Part> some, ThreadPool* threads = nullptr) const;
  // Fails if the tensors are no longer as the prefetch found them, or are offered to peers.
  absl::Status Check(const MemberContext& member) const;
  absl::Status Write(const MemberContext& member) const;
  ThreadPool* HelpersOf(const MemberContext& member) const;
  // Frees what was received.
  void Release();

  Fetched result;
  uint64_t instance = 0;
  std::vector<LocalShard> out;
  std::vector<AllocationCheck> gpu_memory;  // Of `out`.
  std::vector<Target> targets;              // Only their shards outlast the prefetch.
  std::shared_ptr<FetchedMemory> fetched_memory;
  std::vector<Part> parts;  // Together they cover the targets.
  std::vector<Staged> staged;
  MemoryOwner staging;
};

}  // namespace tensorferry
