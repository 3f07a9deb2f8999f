#pragma once

#include <functional>
#include <thread>

#include "base/clock.h"
#include "base/mutex.h"
#include "tensorferry/worker.h"

namespace tensorferry {

// Runs a worker's shutdown on the "ferry-stop" thread: it waits for the coordinator if asked to,
// drains, and stops. WorkerRuntime owns it. Any thread may call it, and no call blocks.
class GracefulStop {
 public:
  struct Steps {
    std::function<void(const WaitLimit&)> drain;
    std::function<void()> stop;
  };

  // `stopped` is requested once the worker stops, for whatever reason.
  GracefulStop(std::string worker, const ShutdownOptions& options, std::stop_token stopped,
               Steps steps)
      : worker_(std::move(worker)),
        options_(options),
        stopped_(std::move(stopped)),
        steps_(std::move(steps)) {}

  // The thread starts with the worker, so that a process that has run out of threads can stop.
  absl::Status Start();
  void Begin();
  // Begins, and ends the wait for the coordinator. Nothing is drained after a failure.
  void Proceed(const absl::Status& failure, bool drain = true);
  absl::Status failure() const;

 private:
  void Run();

  const std::string worker_;
  const ShutdownOptions options_;
  const std::stop_token stopped_;
  const Steps steps_;

  mutable Mutex mutex_;
  CondVar changed_;
  bool begun_ ABSL_GUARDED_BY(mutex_) = false;
  bool may_proceed_ ABSL_GUARDED_BY(mutex_) = false;
  bool drains_ ABSL_GUARDED_BY(mutex_) = true;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace tensorferry
