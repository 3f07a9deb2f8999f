#include "graph/ops/kernel_threads.h"

#include <pthread.h>

#include <thread>

#include "base/exhaustion.h"
#include "base/log.h"

namespace tensorferry {
namespace {

constexpr Nanos kMaxIdleTime = std::chrono::seconds(30);

thread_local const KernelThreads* owner_of_this_thread = nullptr;

}  // namespace

absl::Status KernelThreads::Submit(std::function<void()> task) {
  const MutexLock lock(mutex_);
  if (idle_ <= tasks_.size() && threads_ == max_threads_ && !std::exchange(warned_, true)) {
    Log(LogLevel::kWarning, "a worker runs its limit of ", max_threads_,
        " ops at once, and further ones wait; those of aborted steps count until they return");
  }
  if (idle_ <= tasks_.size() && threads_ < max_threads_) {
    absl::Status started = CatchExhaustion(
        [this] { std::thread([self = shared_from_this()] { self->Serve(); }).detach(); });
    if (started.ok()) {
      ++threads_;
    } else if (threads_ == 0 || when_exhausted_ == WhenExhausted::kFail) {
      return started;
    }
  }
  tasks_.push_back(std::move(task));
  work_arrived_.NotifyOne();
  return absl::OkStatus();
}

void KernelThreads::Serve() {
  pthread_setname_np(pthread_self(), "ferry-kernel");
  owner_of_this_thread = this;
  MutexLock lock(mutex_);
  while (true) {
    ++idle_;
    work_arrived_.WaitUntil(
        mutex_, Now() + kMaxIdleTime,
        [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_ || !tasks_.empty(); });
    --idle_;
    if (tasks_.empty()) break;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.Unlock();
    std::exchange(task, nullptr)();
    lock.Relock();
  }
  --threads_;
  thread_ended_.NotifyAll();
}

int KernelThreads::Stop(Instant deadline) {
  const int own = owner_of_this_thread == this ? 1 : 0;  // An op may stop its own worker.
  const MutexLock lock(mutex_);
  stopping_ = true;
  work_arrived_.NotifyAll();
  thread_ended_.WaitUntil(mutex_, deadline,
                          [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return threads_ == own; });
  return threads_ - own;
}

}  // namespace tensorferry
