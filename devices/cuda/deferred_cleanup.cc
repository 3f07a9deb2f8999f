#include "devices/cuda/deferred_cleanup.h"

#include <pthread.h>

#include <list>
#include <thread>
#include <utility>

#include "base/exhaustion.h"
#include "base/log.h"
#include "base/mutex.h"

namespace tensorferry {
namespace {

// One for the process, never destroyed. Its thread exists only while there are tasks.
class CleanupQueue {
 public:
  void Add(std::function<bool()> task) {
    const MutexLock lock(mutex_);
    added_.push_back(std::move(task));
    if (running_) return;
    const absl::Status status =
        CatchExhaustion([this] { std::thread([this] { Run(); }).detach(); });
    running_ = status.ok();  // If not, the next Add tries again, and this task waits for that.
    if (!running_ && added_.size() == 1) {
      Log(LogLevel::kWarning, "GPU memory will be freed late: ", status.message());
    }
  }

 private:
  using Tasks = std::list<std::function<bool()>>;

  void Run() {
    pthread_setname_np(pthread_self(), "ferry-cleanup");
    for (Tasks tasks; TakeAdded(tasks);) {
      tasks.remove_if([](const auto& task) { return task(); });
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }

  bool TakeAdded(Tasks& tasks) {
    const MutexLock lock(mutex_);
    tasks.splice(tasks.end(), added_);
    return running_ = !tasks.empty();
  }

  Mutex mutex_;
  Tasks added_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

void DeferCleanup(std::function<bool()> task) {
  static auto* const queue = new CleanupQueue;
  queue->Add(std::move(task));
}

}  // namespace tensorferry
