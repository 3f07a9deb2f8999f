#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"

#include "base/clock.h"
#include "base/mutex.h"

namespace tensorferry {

// Threads that start as tasks need them, up to a limit. They are detached and share ownership of
// the pool, so a task that never returns cannot keep a worker from stopping. Any thread may call
// it.
class ThreadPool : public std::enable_shared_from_this<ThreadPool> {
 public:
  // What Submit does when the system cannot start another thread.
  enum class WhenExhausted { kQueue, kFail };

  // `name` is each thread's. Any `warning` is logged the first time that a task must wait.
  ThreadPool(const char* name, int max_threads,
             WhenExhausted when_exhausted = WhenExhausted::kQueue, std::string warning = {})
      : name_(name),
        max_threads_(max_threads),
        when_exhausted_(when_exhausted),
        warning_(std::move(warning)) {}

  absl::Status Submit(std::function<void()> task);
  // Runs `work` on this thread, and at the same time on up to `helpers` of the pool's that are
  // free. Each must take items from a shared list until none is left. Returns when all have
  // returned.
  void RunWithHelpers(size_t helpers, const std::function<void()>& work);
  // Lets the threads end once the tasks have run. Returns how many still run at the deadline.
  int Stop(Instant deadline);

 private:
  void Serve();

  const char* const name_;
  const int max_threads_;
  const WhenExhausted when_exhausted_;
  Mutex mutex_;
  CondVar work_arrived_;
  CondVar thread_ended_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  int threads_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t idle_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string warning_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry
