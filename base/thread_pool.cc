#include "base/thread_pool.h"

#include <pthread.h>

#include <thread>

#include "base/exhaustion.h"
#include "base/log.h"

namespace tensorferry {
namespace {

constexpr Nanos kMaxIdleTime = std::chrono::seconds(30);

thread_local const ThreadPool* owner_of_this_thread = nullptr;

}  // namespace

absl::Status ThreadPool::Submit(std::function<void()> task) {
  const MutexLock lock(mutex_);
  if (idle_ <= tasks_.size() && threads_ == max_threads_ && !warning_.empty())
    Log(LogLevel::kWarning, std::exchange(warning_, {}));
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

void ThreadPool::Serve() {
  pthread_setname_np(pthread_self(), name_);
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

int ThreadPool::Stop(Instant deadline) {
  const int own = owner_of_this_thread == this ? 1 : 0;  // A task may stop its own worker.
  const MutexLock lock(mutex_);
  stopping_ = true;
  work_arrived_.NotifyAll();
  thread_ended_.WaitUntil(mutex_, deadline,
                          [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return threads_ == own; });
  return threads_ - own;
}

}  // namespace tensorferry
