#include "worker/graceful_stop.h"

#include <pthread.h>

#include "base/exhaustion.h"
#include "base/log.h"

namespace tensorferry {

absl::Status GracefulStop::Start() {
  return CatchExhaustion([this] { thread_ = std::jthread([this] { Run(); }); });
}

void GracefulStop::Begin() {
  const std::lock_guard lock(mutex_);
  begun_ = true;
  changed_.notify_all();
}

void GracefulStop::StopNow() {
  const std::lock_guard lock(mutex_);
  begun_ = dismissed_ = true;
  drains_ = false;
  changed_.notify_all();
}

void GracefulStop::Dismiss(const absl::Status& failure) {
  const std::lock_guard lock(mutex_);
  begun_ = dismissed_ = true;
  failure_.Update(failure);
  changed_.notify_all();
}

absl::Status GracefulStop::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void GracefulStop::Run() {
  pthread_setname_np(pthread_self(), "ferry-stop");
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stopped_, [this] { return begun_; });
  if (stopped_.stop_requested()) return;
  const bool in_time = !options_.wait_for_coordinator ||
                       changed_.wait_until(lock, stopped_, After(options_.coordinator_timeout),
                                           [this] { return dismissed_; });
  const bool drains = drains_;
  lock.unlock();
  if (!in_time && !stopped_.stop_requested()) {
    Log(LogLevel::kWarning, "no coordinator told ", worker_, " to go within ",
        absl::FormatDuration(options_.coordinator_timeout), ", so it stops anyway");
  }
  if (const absl::Status cause = failure(); !cause.ok()) {
    Log(LogLevel::kWarning, cause.message());
  } else if (drains) {
    steps_.drain({After(options_.drain_timeout), stopped_});
  }
  steps_.stop();
}

}  // namespace tensorferry
