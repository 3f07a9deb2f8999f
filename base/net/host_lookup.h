#pragma once

#include <memory>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"

#include "base/net/network.h"

namespace tensorferry {

// Runs ResolveAll on a thread of its own, because getaddrinfo has no deadline and cannot be
// cancelled. Destroying it does not wait for that thread.
class HostLookup {
 public:
  explicit HostLookup(const HostPort& address);

  // Its stop is requested when the result is ready.
  std::stop_token finished() const { return state_->finished.get_token(); }
  // Call it only once the lookup has finished.
  const absl::StatusOr<std::vector<HostPort>>& result() const { return state_->result; }

 private:
  struct State {
    absl::StatusOr<std::vector<HostPort>> result;
    std::stop_source finished;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tensorferry
