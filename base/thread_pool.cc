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

void ThreadPool::RunWithHelpers(size_t helpers, const std::function<void()>& work) {
  struct Helping {
    Mutex mutex;
    CondVar ended;
    int running ABSL_GUARDED_BY(mutex) = 0;
    bool over ABSL_GUARDED_BY(mutex) = false;  // A helper that comes later must not touch `work`.
  };
  const auto state = std::make_shared<Helping>();
  for (size_t i = 0; i < std::min<size_t>(helpers, max_threads_ - 1); ++i) {
    Submit([state, &work] {
      MutexLock lock(state->mutex);
      if (state->over) return;
      ++state->running;
      lock.Unlock();
      work();
      lock.Relock();
      --state->running;
      state->ended.NotifyOne();
    }).IgnoreError();
  }
  work();
  const MutexLock lock(state->mutex);
  state->over = true;
  state->ended.Wait(state->mutex, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state->mutex) {
    return state->running == 0;
  });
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
