#pragma once

#include <functional>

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
};

inline absl::Status MasterStopping() { return absl::UnavailableError("the master is stopping"); }

// A master and a worker with different versions refuse each other.
inline constexpr uint32_t kControlProtocolVersion = 1;

}  // namespace tensorferry
