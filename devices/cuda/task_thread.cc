#include "devices/cuda/task_thread.h"

#include <pthread.h>

#include <thread>
#include <utility>

#include "base/clock.h"
#include "base/exhaustion.h"

namespace tensorferry {

std::shared_ptr<GpuEvent> TaskThread::Post(std::function<absl::Status()> task) {
  auto event = std::make_shared<GpuEvent>();
  const MutexLock lock(mutex_);
  absl::Status started;
  if (!running_) started = CatchExhaustion([this] { std::thread([this] { Run(); }).detach(); });
  running_ = started.ok();
  if (!running_) {
    event->End(started);
    if (on_failure_ == OnFailure::kDrop) return event;
  }
  tasks_.push_back({std::move(task), running_ ? event : std::make_shared<GpuEvent>()});
  posted_.NotifyOne();
  return event;
}

void TaskThread::Run() {
  pthread_setname_np(pthread_self(), name_);
  MutexLock lock(mutex_);
  while (posted_.WaitUntil(mutex_, Now() + std::chrono::seconds(1),
                           [this]()
                               ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !tasks_.empty(); })) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.Unlock();
    absl::Status outcome = std::exchange(task.run, nullptr)();
    task.event->End(std::move(outcome));
    lock.Relock();
  }
  running_ = false;
}

}  // namespace tensorferry
