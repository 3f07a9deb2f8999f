#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "absl/status/status.h"

#include "base/clock.h"
#include "base/mutex.h"

namespace tensorferry {

// A thread pool for kernels, sources and sinks. These may block, so each gets a thread, up to a
// limit. The threads are detached and share ownership of the pool, so an op that never returns
// cannot keep the worker from stopping. Any thread may call it.
class KernelThreads : public std::enable_shared_from_this<KernelThreads> {
 public:
  // What Submit does when the system cannot start another thread.
  enum class WhenExhausted { kQueue, kFail };

  explicit KernelThreads(int max_threads = 256,
                         WhenExhausted when_exhausted = WhenExhausted::kQueue)
      : max_threads_(max_threads), when_exhausted_(when_exhausted) {}

  absl::Status Submit(std::function<void()> task);
  // Lets the threads end once the tasks have run. Returns how many still run at the deadline.
  int Stop(Instant deadline);

 private:
  void Serve();

  const int max_threads_;
  const WhenExhausted when_exhausted_;
  Mutex mutex_;
  CondVar work_arrived_;
  CondVar thread_ended_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  int threads_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t idle_ ABSL_GUARDED_BY(mutex_) = 0;
  bool warned_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry
