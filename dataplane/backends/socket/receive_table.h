#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "base/mutex.h"
#include "dataplane/transport/bulk_carrier.h"
#include "dataplane/transport/memory_gate.h"

namespace tensorferry {

// What the threads know of one pull that they receive.
class ReceivingPull {
 public:
  ReceivingPull(const Payload& to, BulkReceive::Listener& owner)
      : destination(to), size(to.size()), listener(&owner) {}

  // Notes a range that has been written, and returns true for the one that makes the message whole.
  // A range comes again if its stream failed before it was acknowledged.
  bool NoteWritten(uint64_t begin, uint64_t end) {
    const MutexLock lock(mutex_);
    auto next = written_.upper_bound(begin);
    if (next != written_.begin() && std::prev(next)->second >= begin) --next;
    for (; next != written_.end() && next->first <= end; next = written_.erase(next)) {
      begin = std::min(begin, next->first);
      end = std::max(end, next->second);
    }
    written_.emplace_hint(next, begin, end);
    return end - begin == size && !std::exchange(whole_, true);
  }

  const Payload& destination;  // Only inside the gate.
  const uint64_t size;
  MemoryGate gate;
  std::atomic<bool> started = false;
  std::atomic<bool> needs_confirmation = false;
  BulkReceive::Listener* listener;  // For the engine, and null once the pull has stopped.

 private:
  Mutex mutex_;
  std::map<uint64_t, uint64_t> written_ ABSL_GUARDED_BY(mutex_);  // From begin to end.
  bool whole_ ABSL_GUARDED_BY(mutex_) = false;
};

// The pulls whose bytes one link expects. Any thread may call it.
class ReceiveTable {
 public:
  void Add(const PullId& id, std::shared_ptr<ReceivingPull> pull) {
    const MutexLock lock(mutex_);
    pulls_[id] = std::move(pull);
  }
  void Remove(const PullId& id) {
    const MutexLock lock(mutex_);
    pulls_.erase(id);
  }
  // Null if it has been given up, or is over.
  std::shared_ptr<ReceivingPull> Find(const PullId& id) const {
    const MutexLock lock(mutex_);
    const auto found = pulls_.find(id);
    return found != pulls_.end() ? found->second : nullptr;
  }
  bool empty() const {
    const MutexLock lock(mutex_);
    return pulls_.empty();
  }

 private:
  mutable Mutex mutex_;
  std::map<PullId, std::shared_ptr<ReceivingPull>> pulls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
