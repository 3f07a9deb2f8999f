#include "runtime/weights/call_waiter.h"

namespace tensorferry {

void CallWaiter::Add(std::shared_ptr<PeerCall> call, std::string peer, OnEnd on_end) {
  entries_.push_back({std::move(call), std::move(peer), std::move(on_end)});
}

std::vector<std::string> CallWaiter::Peers() const {
  std::vector<std::string> peers;
  peers.reserve(entries_.size());
  for (const Entry& entry : entries_) peers.push_back(entry.peer);
  return peers;
}

void CallWaiter::BeginNew() {
  if (entries_.empty() || entries_.back().begun) return;
  const ProgressEngine::Lock lock(*member_.engine, member_.callbacks);
  for (Entry& entry : entries_) {
    if (std::exchange(entry.begun, true)) continue;
    member_.port->Continue(*entry.call, entry.peer, absl::InfiniteDuration());
    entry.call->Then([wakeup = wakeup_] {
      const std::lock_guard pending(wakeup->mutex);
      wakeup->pending = true;
      wakeup->changed.notify_one();
    });
  }
}

bool CallWaiter::Sleep(const WaitLimit& wait_limit) {
  std::unique_lock lock(wakeup_->mutex);
  return wakeup_->changed.wait_until(lock, wait_limit.cancel, wait_limit.deadline,
                                     [this] { return std::exchange(wakeup_->pending, false); });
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

void CallWaiter::Abandon() {
  entries_.remove_if([](const Entry& entry) { return !entry.begun; });
  if (entries_.empty()) return;
  {
    const ProgressEngine::Lock lock(*member_.engine, member_.callbacks);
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
