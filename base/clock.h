// Monotonic time. Logic that tests must steer takes `now` as an argument.
#pragma once

#include <algorithm>
#include <chrono>
#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace tensorferry {

using Instant = std::chrono::steady_clock::time_point;
using Nanos = std::chrono::nanoseconds;

// A deadline that never comes. It is half the range, so adding a timeout cannot overflow.
inline constexpr Instant kNever{Instant::duration::max() / 2};

inline Instant Now() { return std::chrono::steady_clock::now(); }

inline int64_t NanosecondsOf(Instant instant) { return Nanos(instant.time_since_epoch()).count(); }

inline Instant After(absl::Duration timeout, Instant now) {
  if (timeout <= absl::ZeroDuration()) return now;
  const Nanos span(absl::ToInt64Nanoseconds(timeout));
  return span >= kNever - now ? kNever : now + span;
}

inline Instant After(absl::Duration timeout) {
  return timeout == absl::InfiniteDuration() ? kNever : After(timeout, Now());
}

inline absl::Duration TimeUntil(Instant deadline) {
  if (deadline >= kNever) return absl::InfiniteDuration();
  return std::max(absl::FromChrono(deadline - Now()), absl::ZeroDuration());
}

inline std::string ToString(Nanos span) { return absl::FormatDuration(absl::FromChrono(span)); }

// A deadline and a cancellation token: a blocking call gives up at whichever comes first.
struct WaitLimit {
  Instant deadline = kNever;
  std::stop_token cancel = {};

  bool exhausted() const { return cancel.stop_requested() || Now() >= deadline; }
  // Sleeps for `span` at most. Returns whether there is time left to try again.
  bool Pause(Nanos span) const;
  // The error for a call that reached the limit: CANCELLED, or DEADLINE_EXCEEDED with `cause`.
  absl::Status GaveUp(const std::string& cause) const;
};

// Exponential backoff with jitter, for one retry loop. Pauses grow to at most 500 ms.
class Backoff {
 public:
  Nanos Next();

 private:
  Nanos max_pause_ = std::chrono::milliseconds(20);
};

}  // namespace tensorferry
