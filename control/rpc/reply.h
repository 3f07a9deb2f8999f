#pragma once

#include <functional>
#include <stop_token>

#include "absl/status/statusor.h"

#include "base/clock.h"

namespace tensorferry {

// Answers one RPC. Call it exactly once, now or later.
template <typename Response>
using Reply = std::function<void(absl::StatusOr<Response>)>;

// What a handler knows of a call besides its request.
struct RpcContext {
  Instant now;
  Instant deadline = kNever;  // The last moment at which an answer still reaches the caller.
  // Whether the caller showed credentials, or is on this host.
  bool authorised = true;
  std::stop_token dropped = {};  // The caller has cancelled, or its connection has broken.
};

inline absl::Status MasterStopping() { return absl::UnavailableError("the master is stopping"); }

inline absl::Status CallerGone() { return absl::CancelledError("the caller has gone"); }

}  // namespace tensorferry
