#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

#include "base/clock.h"

namespace tensorferry {

// A report lists at most this many of each kind, and counts the rest.
inline constexpr size_t kMaxListed = 100;

// Counts the items that it is shown, and keeps the oldest.
template <typename Item>
class Oldest {
 public:
  explicit Oldest(size_t limit = kMaxListed) : limit_(limit) {}

  // It calls `make` only for an item that is among the oldest so far.
  template <typename Make>
  void Add(Instant since, const Make& make) {
    if (++count_ > limit_) {
      if (since >= items_.rbegin()->first) return;
      items_.erase(std::prev(items_.end()));
    }
    items_.emplace(since, make());
  }

  uint64_t count() const { return count_; }
  const std::multimap<Instant, Item>& items() const { return items_; }

 private:
  size_t limit_;
  uint64_t count_ = 0;
  std::multimap<Instant, Item> items_;
};

}  // namespace tensorferry
