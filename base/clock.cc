#include "base/clock.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "base/mutex.h"
#include "base/system.h"

namespace tensorferry {

bool WaitLimit::Pause(Nanos span) const {
  Mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_until(lock, cancel, std::min(deadline, Now() + span),
                                           [] { return false; });
  return !exhausted();
}

absl::Status WaitLimit::GaveUp(const std::string& cause) const {
  if (cancel.stop_requested()) return absl::CancelledError("cancelled");
  return absl::DeadlineExceededError("timed out: " + cause);
}

Nanos Backoff::Next() {
  const Nanos half = max_pause_ / 2;
  max_pause_ = std::min<Nanos>(2 * max_pause_, std::chrono::milliseconds(500));
  return half + Nanos(RandomId() % half.count());
}

}  // namespace tensorferry
