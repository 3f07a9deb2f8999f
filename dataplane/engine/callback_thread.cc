#include "dataplane/engine/callback_thread.h"

#include <pthread.h>

#include <thread>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace tensorferry {
namespace {

thread_local bool is_callback_thread = false;

}  // namespace

struct CallbackThread::Queue {
  Mutex mutex;
  CondVar posted;
  std::vector<std::function<void()>> callbacks ABSL_GUARDED_BY(mutex);
  std::thread thread ABSL_GUARDED_BY(mutex);
  bool running ABSL_GUARDED_BY(mutex) = true;
  bool stopping ABSL_GUARDED_BY(mutex) = false;
};

CallbackThread::CallbackThread() : queue_(std::make_shared<Queue>()) {
  queue_->thread = std::thread(Run, queue_);
}

bool CallbackThread::IsCurrent() { return is_callback_thread; }

void CallbackThread::MarkCurrent() { is_callback_thread = true; }

void CallbackThread::Post(std::function<void()> callback) {
  const MutexLock lock(queue_->mutex);
  queue_->callbacks.push_back(std::move(callback));
  if (queue_->running) return queue_->posted.NotifyOne();
  std::thread(Run, queue_).detach();
  queue_->running = true;
}

void CallbackThread::Stop() {
  MutexLock lock(queue_->mutex);
  queue_->stopping = true;
  queue_->posted.NotifyOne();
  std::thread thread = std::move(queue_->thread);
  lock.Unlock();
  if (thread.joinable()) IsCurrent() ? thread.detach() : thread.join();
}

void CallbackThread::Run(const std::shared_ptr<Queue>& queue) {
  pthread_setname_np(pthread_self(), "ferry-callback");
  MarkCurrent();
  MutexLock lock(queue->mutex);
  while (true) {
    queue->posted.Wait(queue->mutex, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue->mutex) {
      return queue->stopping || !queue->callbacks.empty();
    });
    if (queue->callbacks.empty()) break;
    std::vector<std::function<void()>> batch = std::exchange(queue->callbacks, {});
    lock.Unlock();
    for (std::function<void()>& callback : batch) std::exchange(callback, nullptr)();
    lock.Relock();
  }
  queue->running = false;
}

}  // namespace tensorferry
