#include "control/client/lease_keeper.h"

#include <algorithm>

namespace tensorferry {

void LeaseKeeper::Hold(const v1::Session& session) {
  const MutexLock lock(mutex_);
  held_[session.name()] = {session.id(), absl::Milliseconds(session.lease_ms())};
  any_added_ = true;
  added_.NotifyAll();
}

void LeaseKeeper::Run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] {
    const MutexLock lock(mutex_);
    added_.NotifyAll();
  });
  const auto woken = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return any_added_ || stop.stop_requested();
  };
  MutexLock lock(mutex_);
  while (!stop.stop_requested()) {
    any_added_ = false;
    v1::RenewSessionsRequest request;
    absl::Duration shortest = absl::Minutes(1);
    for (const auto& [name, held] : held_) {
      (*request.mutable_ids())[name] = held.id;
      shortest = std::min(shortest, held.lease);
    }
    if (!held_.empty()) {
      lock.Unlock();
      const auto response =
          master_.Call(request, {After(shortest), stop}).value_or(v1::RenewSessionsResponse());
      lock.Relock();
      for (uint64_t id : response.unknown_ids()) {
        std::erase_if(held_, [id](const auto& entry) { return entry.second.id == id; });
      }
    }
    added_.WaitUntil(mutex_, After(shortest / 4), woken);
  }
}

}  // namespace tensorferry
