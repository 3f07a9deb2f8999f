#include "runtime/weights/publish/spare_snapshots.h"

#include <algorithm>
#include <set>

namespace tensorferry {
namespace {

constexpr size_t kMaxUnusedNames = 2;
constexpr int kVersionsWanted = 64;

}  // namespace

void SpareSnapshots::Add(const std::string& name, std::shared_ptr<SnapshotMemory> memory,
                         IsInUse is_in_use) {
  spares_.emplace_back(name, std::move(memory));
  // A trainer that retires each version takes turns with two, so that the last is there to compare.
  const auto newest = AreDeltasWanted(name) ? Newest(name) : nullptr;
  bool has_one = false;
  std::set<std::string> unused;
  for (auto spare = spares_.end(); spare != spares_.begin();) {
    const auto& [its_name, its_memory] = *--spare;
    if (unused.size() < kMaxUnusedNames && !is_in_use(its_name)) unused.insert(its_name);
    const bool is_newest = newest != nullptr && its_memory->contents == newest;
    if ((its_name == name && !is_newest && std::exchange(has_one, true)) ||
        (!unused.contains(its_name) && !is_in_use(its_name))) {
      spare = spares_.erase(spare);
    }
  }
}

std::shared_ptr<SnapshotMemory> SpareSnapshots::Take(const std::string& name,
                                                     const SnapshotWriter& writer,
                                                     bool spare_newest, IsInUse is_in_use) {
  auto spare = std::ranges::find_if(spares_, [&](const auto& each) {
    return each.first == name && !(spare_newest && each.second->contents == Newest(name));
  });
  if (spare == spares_.end()) {
    spare = std::ranges::find_if(spares_, [&](const auto& each) {
      const bool awaits_delta =
          AreDeltasWanted(each.first) && each.second->contents == Newest(each.first);
      return each.first != name && !is_in_use(each.first) && !awaits_delta &&
             writer.Fits(*each.second);
    });
  }
  if (spare == spares_.end()) return nullptr;
  std::shared_ptr<SnapshotMemory> memory = std::move(spare->second);
  spares_.erase(spare);
  return memory;
}

void SpareSnapshots::SetNewest(const std::string& name,
                               const std::shared_ptr<const SnapshotContents>& contents) {
  Series& series = series_[name];
  series = {contents, std::max(series.wanted_for - 1, 0)};
  std::erase_if(series_, [](const auto& entry) { return entry.second.newest.expired(); });
}

std::shared_ptr<const SnapshotContents> SpareSnapshots::Newest(const std::string& name) const {
  const auto series = series_.find(name);
  return series == series_.end() ? nullptr : series->second.newest.lock();
}

void SpareSnapshots::NoteDeltasWanted(const std::string& name) {
  series_[name].wanted_for = kVersionsWanted;
  // Names that are published without deltas never come to SetNewest.
  std::erase_if(series_, [&](const auto& entry) {
    return entry.first != name && entry.second.newest.expired();
  });
}

bool SpareSnapshots::AreDeltasWanted(const std::string& name) const {
  const auto series = series_.find(name);
  return series != series_.end() && series->second.wanted_for > 0;
}

}  // namespace tensorferry
