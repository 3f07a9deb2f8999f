#include "dataplane/backends/socket/event_loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>

#include "base/exhaustion.h"

namespace tensorferry {

EventLoop::EventLoop()
    : epoll_(epoll_create1(EPOLL_CLOEXEC)), wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

absl::StatusOr<std::shared_ptr<EventLoop>> EventLoop::Create() {
  auto loop = std::make_shared<EventLoop>();
  epoll_event event{EPOLLIN, {.ptr = nullptr}};
  if (!loop->epoll_.valid() || !loop->wake_.valid() ||
      epoll_ctl(loop->fd(), EPOLL_CTL_ADD, loop->wake_.get(), &event) != 0) {
    return ExhaustionError(errno);
  }
  return loop;
}

absl::Status EventLoop::StartThread(const char* name) {
  return tensorferry::StartThread(thread_, name, [this](const std::stop_token& stop) {
    while (!stop.stop_requested()) RunOnce(/*timeout_ms=*/-1);
  });
}

void EventLoop::Stop() {
  if (thread_.joinable()) {
    thread_.request_stop();
    Post([] {});
    thread_.join();
  }
  const MutexLock run_lock(run_mutex_);
  while (!handlers_.empty()) Forget(*handlers_.begin()->first);
  forgotten_.clear();
  std::vector<Task> dropped;  // After the lock, since their destructors may post.
  const MutexLock lock(mutex_);
  stopped_ = true;
  dropped.swap(tasks_);
}

void EventLoop::Post(Task task, bool wake) {
  const MutexLock lock(mutex_);
  if (stopped_) return;
  tasks_.push_back(std::move(task));
  has_tasks_.store(true, std::memory_order_relaxed);
  if (wake && !std::exchange(woken_, true)) eventfd_write(wake_.get(), 1);
}

bool EventLoop::RunTasks() {
  {
    const MutexLock lock(mutex_);
    has_tasks_.store(false, std::memory_order_relaxed);
    running_.swap(tasks_);
    if (eventfd_t count = 0; std::exchange(woken_, false)) eventfd_read(wake_.get(), &count);
  }
  const bool any = !running_.empty();
  for (Task& task : running_) std::exchange(task, nullptr)();
  running_.clear();
  return any;
}

bool EventLoop::Poll() {
  constexpr unsigned kPollsForEachEpoll = 16;
  // Its callers have a lock of their own.
  const bool finds_work = std::exchange(finds_work_, false);
  if (only_busy_ != nullptr && ++polls_ % kPollsForEachEpoll != 0 &&
      !has_tasks_.load(std::memory_order_relaxed)) {
    const std::optional<bool> read = only_busy_->TryToRead();
    if (read && (*read || !finds_work)) return *read;
  }
  return RunOnce(/*timeout_ms=*/0);
}

bool EventLoop::RunOnce(int timeout_ms) {
  const MutexLock lock(run_mutex_);
  const bool ran = has_tasks_.load(std::memory_order_relaxed) && RunTasks();
  std::array<epoll_event, 32> events;
  const int count = handlers_.empty() && timeout_ms == 0
                        ? 0
                        : epoll_wait(fd(), events.data(), events.size(), ran ? 0 : timeout_ms);
  if (count > 0) only_busy_ = count == 1 ? static_cast<Handler*>(events[0].data.ptr) : nullptr;
  for (int i = 0; i < count; ++i) {
    auto* handler = static_cast<Handler*>(events[i].data.ptr);
    if (handler == nullptr) {
      RunTasks();
    } else if (handler->watched_fd_ >= 0) {
      handler->OnReady(events[i].events);
    }
  }
  forgotten_.clear();
  return ran || count > 0;
}

absl::Status EventLoop::Watch(Handler& handler, int fd, uint32_t events) {
  const bool is_new = handler.watched_fd_ < 0;
  if (!is_new && handler.watched_events_ == events) return absl::OkStatus();
  epoll_event event{events, {.ptr = &handler}};
  if (epoll_ctl(this->fd(), is_new ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event) != 0)
    return ExhaustionError(errno);
  handler.watched_fd_ = fd;
  handler.watched_events_ = events;
  if (is_new) handlers_.emplace(&handler, handler.shared_from_this());
  return absl::OkStatus();
}

void EventLoop::Forget(Handler& handler) {
  if (handler.watched_fd_ < 0) return;
  if (only_busy_ == &handler) only_busy_ = nullptr;
  epoll_ctl(fd(), EPOLL_CTL_DEL, std::exchange(handler.watched_fd_, -1), nullptr);
  forgotten_.push_back(std::move(handlers_.extract(&handler).mapped()));
}

}  // namespace tensorferry
