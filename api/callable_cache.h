#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <tuple>

#include "base/mutex.h"
#include "tensorferry/step.h"

namespace tensorferry {

// An LRU cache of the callables that one Session's Run has made. Any thread may call it.
class CallableCache {
 public:
  // Null if there is none.
  std::shared_ptr<const Callable> Find(const StepSpec& spec) {
    const MutexLock lock(mutex_);
    const auto found = Locate(spec);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void Put(const StepSpec& spec, std::shared_ptr<const Callable> callable) {
    Entries dropped;  // Destroyed after the unlock, since a callable's end takes the engine lock.
    const MutexLock lock(mutex_);
    if (const auto old = Locate(spec); old != entries_.end())
      dropped.splice(dropped.end(), entries_, old);
    entries_.emplace_front(spec, std::move(callable));
    if (entries_.size() > kMaxEntries) dropped.splice(dropped.end(), entries_, --entries_.end());
  }

 private:
  using Entries = std::list<std::pair<StepSpec, std::shared_ptr<const Callable>>>;
  static constexpr size_t kMaxEntries = 64;

  Entries::iterator Locate(const StepSpec& spec) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::find_if(entries_.begin(), entries_.end(), [&](const auto& entry) {
      const StepSpec& known = entry.first;
      return std::tie(known.fetches, known.targets, known.feeds) ==
             std::tie(spec.fetches, spec.targets, spec.feeds);
    });
  }

  Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // The most recently used first.
};

}  // namespace tensorferry
