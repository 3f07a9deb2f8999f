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
};

}  // namespace tensorferry
