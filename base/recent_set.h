#pragma once

#include <cstddef>
#include <list>

#include "absl/container/flat_hash_set.h"

namespace tensorferry {

// A set that forgets its oldest member once it has more than `limit`.
template <typename T>
class RecentSet {
 public:
  explicit RecentSet(size_t limit) : limit_(limit) {}

  bool Contains(const T& member) const { return members_.contains(member); }

  void Add(const T& member) {
    if (!members_.insert(member).second) return;
    in_order_.push_back(member);
    if (in_order_.size() <= limit_) return;
    members_.erase(in_order_.front());
    in_order_.pop_front();
  }

  void Clear() { *this = RecentSet(limit_); }

 private:
  size_t limit_;
  absl::flat_hash_set<T> members_;
  std::list<T> in_order_;
};

}  // namespace tensorferry
