#pragma once

#include <cstddef>
#include <list>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace tensorferry {

// Values by name. Beyond `limit`, it forgets the one that was used longest ago.
template <typename Value>
class RecentMap {
 public:
  explicit RecentMap(size_t limit) : limit_(limit) {}
  RecentMap(const RecentMap&) = delete;
  RecentMap& operator=(const RecentMap&) = delete;

  // It does not count as a use.
  bool Contains(const std::string& name) const { return places_.contains(name); }
  void Clear() {
    places_.clear();
    entries_.clear();
  }

  // Null if there is none. It counts as a use.
  Value* Find(const std::string& name) {
    const auto found = places_.find(name);
    if (found == places_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return &found->second->second;
  }

  // Returns the value that it forgot to make room, if any.
  std::optional<Value> Set(const std::string& name, Value value) {
    if (Value* held = Find(name)) return *held = std::move(value), std::nullopt;
    const auto added = entries_.emplace(entries_.end(), name, std::move(value));
    places_.emplace(added->first, added);
    if (entries_.size() <= limit_) return std::nullopt;
    places_.erase(entries_.front().first);
    Value forgotten = std::move(entries_.front().second);
    entries_.pop_front();
    return forgotten;
  }

 private:
  using Entries = std::list<std::pair<std::string, Value>>;

  const size_t limit_;
  Entries entries_;  // Longest unused first.
  absl::flat_hash_map<absl::string_view, typename Entries::iterator> places_;
};

}  // namespace tensorferry
