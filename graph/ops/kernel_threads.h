#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "absl/status/status.h"

#include "base/clock.h"

namespace tensorferry {

// Runs a worker's kernels. Kernels may block, so there is a thread for each, up to a limit. The
// threads are detached, so that one which never returns cannot hold up the worker's end. Any thread
// may call it.
class KernelThreads : public std::enable_shared_from_this<KernelThreads> {
 public:
  // What Submit does when the system gives it no further thread.
  enum class WhenRefused { kQueue, kFail };

  explicit KernelThreads(int most_threads = 256, WhenRefused when_refused = WhenRefused::kQueue)
      : most_threads_(most_threads), when_refused_(when_refused) {}

  absl::Status Submit(std::function<void()> task);
  // Lets the threads end once the tasks have run. Returns how many still run at the deadline.
  int Stop(Instant deadline);

 private:
  void Serve();

  const int most_threads_;
  const WhenRefused when_refused_;
  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable thread_ended_;
  std::deque<std::function<void()>> tasks_;
  int threads_ = 0;
  size_t idle_ = 0;
  bool warned_ = false;
  bool stopping_ = false;
};

}  // namespace tensorferry
