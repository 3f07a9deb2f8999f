#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"

#include "base/mutex.h"
#include "base/system.h"

namespace tensorferry {

// An epoll set and a queue of tasks. It has a thread of its own, or else whoever calls RunOnce
// drives it; "in the loop" means there.
class EventLoop {
 public:
  using Task = absl::AnyInvocable<void()>;

  // Watches one descriptor. The loop keeps it alive meanwhile.
  class Handler : public std::enable_shared_from_this<Handler> {
   public:
    virtual ~Handler() = default;
    // `events` are epoll's.
    virtual void OnReady(uint32_t events) = 0;
    // Reads without having been told that there is anything. Nothing if it cannot do that, and
    // otherwise whether there was.
    virtual std::optional<bool> TryToRead() { return std::nullopt; }

   private:
    friend class EventLoop;
    int watched_fd_ = -1;
    uint32_t watched_events_ = 0;
  };

  static absl::StatusOr<std::shared_ptr<EventLoop>> Create();
  EventLoop();
  ~EventLoop() { Stop(); }

  absl::Status StartThread(const char* name);
  // Ends the thread, and drops every handler and task, now and from now on.
  void Stop();

  // Any thread may call it. Without `wake`, the caller sees to it that the loop runs.
  void Post(Task task, bool wake = true);
  // Readable while there is work.
  int fd() const { return epoll_.get(); }
  // Returns whether there was any. Callers take turns.
  bool RunOnce(int timeout_ms);
  // RunOnce(0) for a caller that polls again and again. While only one handler has work, most calls
  // just let it read, which saves a system call between a message and its answer.
  bool Poll();
  // Makes the next Poll look at every descriptor.
  void PollAllNext() { only_busy_ = nullptr; }
  // The same, unless the handler that had work last has more. For a caller that is about to sleep.
  void FindWorkNext() { finds_work_ = true; }

  // In the loop. Watch also changes the events of a handler that is being watched.
  absl::Status Watch(Handler& handler, int fd, uint32_t events);
  void Forget(Handler& handler);

 private:
  bool RunTasks();

  const FileDescriptor epoll_;
  const FileDescriptor wake_;

  Mutex run_mutex_;
  absl::flat_hash_map<Handler*, std::shared_ptr<Handler>> handlers_;
  std::vector<std::shared_ptr<Handler>> forgotten_;  // This turn's events may still name them.
  std::vector<Task> running_;
  Handler* only_busy_ = nullptr;  // In the last turn that had events.
  unsigned polls_ = 0;
  bool finds_work_ = false;

  Mutex mutex_;
  std::vector<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> has_tasks_ = false;

  std::jthread thread_;
};

}  // namespace tensorferry
