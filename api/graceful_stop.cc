#include "api/graceful_stop.h"

#include "base/log.h"

namespace tensorferry {

void GracefulStop::Begin() {
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable() && !stopped_.stop_requested()) thread_ = std::jthread([this] { Run(); });
}

void GracefulStop::Dismiss(const absl::Status& failure) {
  {
    const std::lock_guard lock(mutex_);
    dismissed_ = true;
    failure_.Update(failure);
    changed_.notify_all();
  }
  Begin();
}

absl::Status GracefulStop::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void GracefulStop::Run() {
  std::unique_lock lock(mutex_);
  const bool in_time = !options_.wait_for_coordinator ||
                       changed_.wait_until(lock, stopped_, After(options_.coordinator_timeout),
                                           [this] { return dismissed_; });
  lock.unlock();
  if (!in_time && !stopped_.stop_requested()) {
    Log(LogLevel::kWarning, "no coordinator told ", worker_, " to go within ",
        absl::FormatDuration(options_.coordinator_timeout), ", so it stops anyway");
  }
  if (const absl::Status cause = failure(); cause.ok()) {
    steps_.drain({After(options_.drain_timeout), stopped_});
  } else {
    Log(LogLevel::kWarning, cause.message());
  }
  steps_.stop();
}

}  // namespace tensorferry
