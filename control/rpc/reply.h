#pragma once

#include <functional>
#include <stop_token>

#include "absl/status/statusor.h"

#include "base/clock.h"

namespace tensorferry {

// Answers one RPC. Call it exactly once, now or later.
template <typename Response>
using Reply = std::function<void(absl::StatusOr<Response>)>;

struct CallTimes {
  Instant now;
  Instant deadline = kNever;  // The last moment at which an answer still reaches the caller.
  // Whether the caller showed credentials, or is on this host.
  bool authorised = true;
  std::stop_token dropped = {};  // The caller has cancelled, or its connection has broken.
};

inline absl::Status MasterStopping() { return absl::UnavailableError("the master is stopping"); }

inline absl::Status CallerGone() { return absl::CancelledError("the caller has gone"); }

// A worker takes up to this long to find that its master is back.
inline constexpr Nanos kReconnectTime = std::chrono::seconds(2);

// Each heartbeat waits an interval for its answer, and gets half of one more.
inline uint64_t HeartbeatsMissedIn(Nanos silence, Nanos interval) {
  return std::max<int64_t>((silence - interval / 2) / interval, 0);
}

// A master and a worker with different versions refuse each other.
inline constexpr uint32_t kControlProtocolVersion = 2;

}  // namespace tensorferry
