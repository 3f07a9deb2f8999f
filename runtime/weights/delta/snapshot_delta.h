#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "absl/container/flat_hash_map.h"

#include "base/ownership.h"
#include "base/thread_pool.h"
#include "runtime/weights/delta/delta.h"

namespace tensorferry {

// The version that a snapshot's memory holds. That memory is not written while this exists, so only
// the memory's owner and a comparison under way keep it.
struct SnapshotContents {
  std::shared_ptr<const std::vector<LocalShard>> shards;
  GpuEvents copies;  // The memory is filled once these have passed.
  std::vector<MemoryOwner> memory;
  std::shared_ptr<Delta> delta;  // The one that leads here, if any.
  std::atomic<uint64_t> instance = 0;
  Guard<struct ContentsTag> on_end;
};

// A publisher's delta, found by comparing two snapshots. That begins with Start or with the first
// request, and yields nothing if either snapshot is gone by then.
class SnapshotDelta : public Delta, public std::enable_shared_from_this<SnapshotDelta> {
 public:
  SnapshotDelta(const std::shared_ptr<const SnapshotContents>& before,
                const std::shared_ptr<const SnapshotContents>& after,
                std::shared_ptr<ThreadPool> threads, std::stop_token stopping);

  // Compares all of it in the background. Repeatable.
  void Start();
  // The caller compares what the background has not reached.
  absl::StatusOr<std::vector<const Patch*>> PatchesOf(const ShardSpec& shard, const Box& box,
                                                      const WaitLimit& wait_limit) override;

 private:
  struct Snapshots {
    std::shared_ptr<const SnapshotContents> before;
    std::shared_ptr<const SnapshotContents> after;
  };

  struct Part {
    const LocalShard* before;  // These two are valid while the snapshots are.
    const LocalShard* after;
    Box box;
    std::once_flag compared = {};
    std::optional<Patch> patch = {};
  };

  std::optional<Snapshots> LockSnapshots() const;
  // Waits until both are filled, and lists the parts.
  absl::Status Prepare(const Snapshots& snapshots, const WaitLimit& wait_limit);
  void ListParts(const Snapshots& snapshots);
  void Compare(Part& part);
  void ContinueLater(Snapshots snapshots, size_t next);

  const std::weak_ptr<const SnapshotContents> before_;
  const std::weak_ptr<const SnapshotContents> after_;
  const std::shared_ptr<ThreadPool> threads_;
  const std::stop_token stopping_;
  std::once_flag started_;
  std::once_flag listed_;
  std::deque<Part> parts_;
  absl::flat_hash_map<std::string, std::pair<size_t, size_t>> parts_of_shard_;  // First and last.
  std::atomic<bool> complete_ = false;
};

}  // namespace tensorferry
