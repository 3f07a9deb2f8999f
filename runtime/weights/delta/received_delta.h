#pragma once

#include <optional>

#include "absl/container/node_hash_map.h"

#include "runtime/weights/delta/delta.h"
#include "tensor/box_index.h"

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
    uint32_t tie;  // Of two shards that are alike but in different memory, one's patches are kept.
    std::vector<std::unique_ptr<const Patch>> patches = {};
    std::optional<BoxIndex> index = {};  // Of the first `indexed`.
    size_t indexed = 0;
    size_t scanned = 0;  // How many of the others have been looked at since.
  };

  Mutex patches_mutex_;
  absl::node_hash_map<std::string, OfShard> shards_ ABSL_GUARDED_BY(patches_mutex_);
};

}  // namespace tensorferry
