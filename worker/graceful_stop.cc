#include "worker/graceful_stop.h"

#include "base/exhaustion.h"
#include "base/log.h"

namespace tensorferry {

absl::Status GracefulStop::Start() {
  return StartThread(thread_, "ferry-stop", [this](auto&) { Run(); });
}

void GracefulStop::Begin() {
  const MutexLock lock(mutex_);
  begun_ = true;
  changed_.NotifyAll();
}

void GracefulStop::Proceed(const absl::Status& failure, bool drain) {
  const MutexLock lock(mutex_);
  begun_ = may_proceed_ = true;
  drains_ = drains_ && drain;
  failure_.Update(failure);
  changed_.NotifyAll();
}

absl::Status GracefulStop::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

void GracefulStop::Run() {
  // The worker's stop ends both waits.
  const std::stop_callback on_stop(stopped_, [this] { Proceed(absl::OkStatus()); });
  MutexLock lock(mutex_);
  changed_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return begun_; });
  if (stopped_.stop_requested()) return;
  const bool in_time =
      !options_.wait_for_coordinator ||
      changed_.WaitUntil(mutex_, After(options_.coordinator_timeout),
                         [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return may_proceed_; });
  const bool drains = drains_;
  lock.Unlock();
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
