#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "absl/status/status.h"

#include "base/clock.h"
#include "tensorferry/worker.h"

namespace tensorferry {

// Takes a worker from lame duck to stopped, on a thread of its own. Any thread may call it, and no
// call blocks.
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
  // Stops the worker without waiting or draining.
  void StopNow();
  // Ends the wait for the coordinator. After a failure nothing is drained either.
  void Dismiss(const absl::Status& failure);
  absl::Status failure() const;

 private:
  void Run();

  const std::string worker_;
  const ShutdownOptions options_;
  const std::stop_token stopped_;
  const Steps steps_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  bool begun_ = false;
  bool dismissed_ = false;
  bool drains_ = true;
  absl::Status failure_;
  std::jthread thread_;
};

}  // namespace tensorferry
