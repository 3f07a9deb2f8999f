#include "runtime/weights/call_waiter.h"

#include <set>

#include "base/text.h"

namespace tensorferry {

void CallWaiter::Add(std::shared_ptr<PeerCall> call, std::string peer, OnEnd on_end) {
  entries_.push_back({std::move(call), std::move(peer), std::move(on_end)});
}

void CallWaiter::BeginNew() {
  if (entries_.empty() || entries_.back().begun) return;
  const ProgressEngine::Lock lock(*member_.engine);
  for (Entry& entry : entries_) {
    if (std::exchange(entry.begun, true)) continue;
    member_.port->Continue(*entry.call, entry.peer, absl::InfiniteDuration());
    entry.call->Then([wakeup = wakeup_] {
      const MutexLock lock(wakeup->mutex);
      wakeup->pending = true;
      wakeup->changed.notify_one();
    });
  }
}

bool CallWaiter::Sleep(const WaitLimit& wait_limit) {
  Wakeup& wakeup = *wakeup_;
  const auto take = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(wakeup.mutex) {
    return std::exchange(wakeup.pending, false);
  };
  const MutexLock lock(wakeup.mutex);
  return wakeup.changed.wait_until(wakeup.mutex, wait_limit.cancel, wait_limit.deadline, take);
}

bool CallWaiter::Await(const WaitLimit& wait_limit) {
  if (wait_limit.exhausted()) return false;
  BeginNew();
  if (!Sleep(wait_limit)) return false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (!entry->call->done()) {
      ++entry;
      continue;
    }
    const Entry ended = std::move(*entry);
    entry = entries_.erase(entry);
    ended.on_end(*ended.call);
  }
  return true;
}

absl::Status CallWaiter::AwaitAll(const WaitLimit& wait_limit, const char* before,
                                  const char* after) {
  while (!idle()) {
    if (!Await(wait_limit)) return wait_limit.GaveUp(before + ListPeers() + after);
  }
  return absl::OkStatus();
}

std::string CallWaiter::ListPeers() const {
  std::set<std::string> peers;
  for (const Entry& entry : entries_) peers.insert(entry.peer);
  return ListNames({peers.begin(), peers.end()});
}

void CallWaiter::Abandon() {
  entries_.remove_if([](const Entry& entry) { return !entry.begun; });
  if (entries_.empty()) return;
  {
    const ProgressEngine::Lock lock(*member_.engine);
    const absl::Status given_up = absl::AbortedError("the fetch was given up");
    for (const Entry& entry : entries_) {
      if (!entry.call->done()) entry.call->Interrupt(given_up, given_up);
    }
  }
  for (; !entries_.empty(); entries_.pop_front()) {
    while (!entries_.front().call->done()) Sleep({});
  }
}

}  // namespace tensorferry
