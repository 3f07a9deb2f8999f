#include "runtime/weights/fetch/fetched_memory.h"

#include <algorithm>
#include <map>

#include "absl/hash/hash.h"

#include "base/limits.h"

namespace tensorferry {
namespace {

// A program may take turns with so many copies of a model.
constexpr size_t kVersionsRemembered = 8;

size_t HashOfPlace(const LocalShard& shard) {
  const ShardSpec& spec = shard.spec;
  return absl::HashOf(shard.view.data, spec.name, spec.dtype, spec.box.offset, spec.box.shape,
                      StridesOf(shard.view));
}

}  // namespace

std::optional<FetchedMemory::Base> FetchedMemory::FindBase(const std::vector<Target>& targets,
                                                           uint64_t run) const {
  std::vector<uint64_t> instances(targets.size());
  std::map<uint64_t, uint64_t> sizes;
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < targets.size() && !instances_.empty(); ++i) {
    const auto found = instances_.find(HashOfPlace(targets[i].shard));
    if (found != instances_.end()) sizes[instances[i] = found->second] += targets[i].size();
  }
  const auto best = std::ranges::max_element(versions_, {}, [&](const Version& version) {
    return version.run == run ? sizes[version.instance] : 0;
  });
  if (best == versions_.end() || best->run != run || sizes[best->instance] == 0)
    return std::nullopt;
  Base base{*best, std::vector<bool>(targets.size())};
  for (size_t i = 0; i < targets.size(); ++i) base.held_by[i] = instances[i] == best->instance;
  return base;
}

void FetchedMemory::Remember(const std::vector<Target>& targets, const Version& version) {
  const MutexLock lock(mutex_);
  std::erase_if(versions_, [&](const Version& old) { return old.instance == version.instance; });
  versions_.push_back(version);
  if (instances_.size() > kMaxTensorsInMessage) instances_.clear();
  for (const Target& target : targets) instances_[HashOfPlace(target.shard)] = version.instance;
  if (versions_.size() <= kVersionsRemembered) return;
  // Memory that was overwritten since no longer counts for its old version.
  std::map<uint64_t, size_t> uses;
  for (const auto& [place, instance] : instances_) ++uses[instance];
  std::erase_if(versions_, [&](const Version& old) { return !uses.contains(old.instance); });
  if (versions_.size() <= kVersionsRemembered) return;
  const uint64_t oldest = versions_.front().instance;
  absl::erase_if(instances_, [&](const auto& entry) { return entry.second == oldest; });
  versions_.pop_front();
}

}  // namespace tensorferry
