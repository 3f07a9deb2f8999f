#include "runtime/weights/delta/received_delta.h"

namespace tensorferry {
namespace {

constexpr size_t kScansPerIndex = 32;

}  // namespace

void ReceivedDelta::Add(const ShardSpec& shard, Patch patch) {
  const MutexLock lock(patches_mutex_);
  OfShard& known = shards_.try_emplace(KeyOf(shard), OfShard{shard.tie}).first->second;
  if (known.tie != shard.tie) return;
  CountMemory(patch);
  known.patches.push_back(std::make_unique<Patch>(std::move(patch)));
}

absl::StatusOr<std::vector<const Patch*>> ReceivedDelta::PatchesOf(
    const ShardSpec& shard, const Box& box, const WaitLimit& /*wait_limit*/) {
  std::vector<const Patch*> found;
  const MutexLock lock(patches_mutex_);
  const auto known = shards_.find(KeyOf(shard));
  if (known == shards_.end()) return found;
  auto& [tie, patches, index, indexed, scanned] = known->second;
  // Patches keep coming, so the index is rebuilt whenever doing without has cost as much.
  if ((scanned += patches.size() - indexed) > kScansPerIndex * patches.size()) {
    std::vector<const Box*> boxes;
    boxes.reserve(patches.size());
    for (const auto& patch : patches) boxes.push_back(&patch->box);
    index.emplace(std::move(boxes));
    indexed = patches.size();
    scanned = 0;
  }
  if (index) {
    for (const uint32_t i : index->Overlapping(box)) found.push_back(patches[i].get());
  }
  for (size_t i = indexed; i < patches.size(); ++i) {
    if (patches[i]->box.Overlaps(box)) found.push_back(patches[i].get());
  }
  return found;
}

}  // namespace tensorferry
