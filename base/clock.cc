#include "base/clock.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "base/system.h"

namespace tensorferry {

bool WaitLimit::Pause(Nanos span) const {
  std::mutex mutex;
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
  const Nanos half = longest_ / 2;
  longest_ = std::min<Nanos>(2 * longest_, std::chrono::milliseconds(500));
  return half + Nanos(RandomId() % half.count());
}

}  // namespace tensorferry
