#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <tuple>

#include "tensorferry/step.h"

namespace tensorferry {

// The callables that Session::Run has made lately. Any thread may call it.
class CallableCache {
 public:
  // Null if there is none.
  std::shared_ptr<const Callable> Find(const StepSpec& spec) {
    const std::lock_guard lock(mutex_);
    const auto found = Locate(spec);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void Put(const StepSpec& spec, std::shared_ptr<const Callable> callable) {
    Entries dropped;  // After the lock, since dropping may run callbacks.
    const std::lock_guard lock(mutex_);
    if (const auto old = Locate(spec); old != entries_.end())
      dropped.splice(dropped.end(), entries_, old);
    entries_.emplace_front(spec, std::move(callable));
    if (entries_.size() > kMost) dropped.splice(dropped.end(), entries_, --entries_.end());
  }

 private:
  using Entries = std::list<std::pair<StepSpec, std::shared_ptr<const Callable>>>;
  static constexpr size_t kMost = 64;

  Entries::iterator Locate(const StepSpec& spec) {
    return std::find_if(entries_.begin(), entries_.end(), [&](const auto& entry) {
      const StepSpec& known = entry.first;
      return std::tie(known.fetches, known.targets, known.feeds) ==
             std::tie(spec.fetches, spec.targets, spec.feeds);
    });
  }

  std::mutex mutex_;
  Entries entries_;  // The latest first.
};

}  // namespace tensorferry
