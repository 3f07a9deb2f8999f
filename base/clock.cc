#include "base/clock.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

namespace tensorferry {

bool Patience::Pause(Nanos span) const {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_until(lock, cancel, std::min(deadline, Now() + span),
                                           [] { return false; });
  return !exhausted();
}

}  // namespace tensorferry
