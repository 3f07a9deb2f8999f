#include "graph/ops/kernel_threads.h"

#include <pthread.h>

#include <thread>

#include "base/exhaustion.h"
#include "base/log.h"

namespace tensorferry {
namespace {

constexpr Nanos kLongestIdle = std::chrono::seconds(30);

thread_local const KernelThreads* owner_of_this_thread = nullptr;

}  // namespace

absl::Status KernelThreads::Submit(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (idle_ <= tasks_.size() && threads_ == most_threads_ && !std::exchange(warned_, true)) {
    Log(LogLevel::kWarning, "a worker runs its limit of ", most_threads_,
        " ops at once, and further ones wait; those of aborted steps count until they return");
  }
  if (idle_ <= tasks_.size() && threads_ < most_threads_) {
    absl::Status started = CatchExhaustion(
        [this] { std::thread([self = shared_from_this()] { self->Serve(); }).detach(); });
    if (started.ok()) {
      ++threads_;
    } else if (threads_ == 0 || when_refused_ == WhenRefused::kFail) {
      return started;
    }
  }
  tasks_.push_back(std::move(task));
  work_arrived_.notify_one();
  return absl::OkStatus();
}

void KernelThreads::Serve() {
  pthread_setname_np(pthread_self(), "ferry-kernel");
  owner_of_this_thread = this;
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_;
    work_arrived_.wait_for(lock, kLongestIdle, [this] { return stopping_ || !tasks_.empty(); });
    --idle_;
    if (tasks_.empty()) break;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
  --threads_;
  thread_ended_.notify_all();
}

int KernelThreads::Stop(Instant deadline) {
  const int own = owner_of_this_thread == this ? 1 : 0;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  work_arrived_.notify_all();
  thread_ended_.wait_until(lock, deadline, [&] { return threads_ == own; });
  return threads_ - own;
}

}  // namespace tensorferry
