#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "base/mutex.h"
#include "devices/gpu.h"

namespace tensorferry {

// Runs tasks in order on a thread that exists only while it has had work lately. A CudaGpu owns it,
// since it must live as long as the process. Any thread may call it.
class TaskThread {
 public:
  // What becomes of a task when no thread can start. Its event fails either way.
  enum class OnFailure { kDrop, kRunLater };

  explicit TaskThread(const char* name, OnFailure on_failure = OnFailure::kDrop)
      : name_(name), on_failure_(on_failure) {}

  // The event has the task's result, once the task has run and been destroyed.
  std::shared_ptr<GpuEvent> Post(std::function<absl::Status()> task);

 private:
  struct Task {
    std::function<absl::Status()> run;
    std::shared_ptr<GpuEvent> event;
  };

  void Run();

  const char* const name_;
  const OnFailure on_failure_;
  Mutex mutex_;
  CondVar posted_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry
