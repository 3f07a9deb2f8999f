#include "runtime/weights/delta/received_delta.h"

namespace tensorferry {

void ReceivedDelta::Add(const ShardSpec& shard, Patch patch) {
  CountMemory(patch);
  const Box box = patch.box;
  const MutexLock lock(patches_mutex_);
  OfShard& known = shards_[KeyOf(shard)];
  if (!box.shape.empty()) known.most_rows = std::max(known.most_rows, box.shape[0]);
  known.by_offset.try_emplace(box.offset, std::move(patch));
}

absl::StatusOr<std::vector<const Patch*>> ReceivedDelta::PatchesOf(
    const ShardSpec& shard, const Box& box, const WaitLimit& /*wait_limit*/) {
  std::vector<const Patch*> patches;
  const MutexLock lock(patches_mutex_);
  const auto known = shards_.find(KeyOf(shard));
  if (known == shards_.end()) return patches;
  const std::map<Dims, Patch>& all = known->second.by_offset;
  if (const auto same = all.find(box.offset); same != all.end() && same->second.box.Contains(box))
    return std::vector{&same->second};
  // Any other box has rows.
  for (auto next = all.lower_bound({box.offset[0] - known->second.most_rows + 1});
       next != all.end() && next->first[0] < box.end(0); ++next) {
    if (next->second.box.Overlaps(box)) patches.push_back(&next->second);
  }
  return patches;
}

}  // namespace tensorferry
