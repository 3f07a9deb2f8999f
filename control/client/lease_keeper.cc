#include "control/client/lease_keeper.h"

#include <algorithm>

namespace tensorferry {

void LeaseKeeper::Hold(const v1::Session& session) {
  const std::lock_guard lock(mutex_);
  held_[session.name()] = {session.id(), absl::Milliseconds(session.lease_ms())};
  any_added_ = true;
  added_.notify_all();
}

void LeaseKeeper::Run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    any_added_ = false;
    v1::RenewSessionsRequest request;
    absl::Duration shortest = absl::Minutes(1);
    for (const auto& [name, held] : held_) {
      (*request.mutable_ids())[name] = held.id;
      shortest = std::min(shortest, held.lease);
    }
    if (!held_.empty()) {
      lock.unlock();
      const auto response =
          master_.Call(request, {After(shortest), stop}).value_or(v1::RenewSessionsResponse());
      lock.lock();
      for (uint64_t id : response.unknown_ids()) {
        std::erase_if(held_, [id](const auto& entry) { return entry.second.id == id; });
      }
    }
    added_.wait_until(lock, stop, After(shortest / 4), [this] { return any_added_; });
  }
}

}  // namespace tensorferry
