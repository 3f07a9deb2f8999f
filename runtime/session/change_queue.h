#pragma once

#include <deque>

#include "tensorferry/session.h"

namespace tensorferry {

// The changes of membership that one watcher has yet to read. Used under the engine's lock.
struct ChangeQueue {
  static constexpr size_t kMaxSize = 100'000;

  void Add(const MemberChange& change) {
    overflowed |= changes.size() == kMaxSize;
    if (!overflowed) changes.push_back(change);
  }

  std::deque<MemberChange> changes;
  bool overflowed = false;
};

}  // namespace tensorferry
