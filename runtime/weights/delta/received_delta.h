#pragma once

#include <map>

#include "absl/container/node_hash_map.h"

#include "runtime/weights/delta/delta.h"

namespace tensorferry {

// The patches that a reader which serves has received, kept to pass them on.
class ReceivedDelta : public Delta {
 public:
  using Delta::Delta;

  void Add(const ShardSpec& shard, Patch patch);
  absl::StatusOr<std::vector<const Patch*>> PatchesOf(const ShardSpec& shard, const Box& box,
                                                      const WaitLimit& wait_limit) override;

 private:
  struct OfShard {
    std::map<Dims, Patch> by_offset;
    int64_t most_rows = 0;  // In one patch.
  };

  Mutex patches_mutex_;
  absl::node_hash_map<std::string, OfShard> shards_ ABSL_GUARDED_BY(patches_mutex_);
};

}  // namespace tensorferry
