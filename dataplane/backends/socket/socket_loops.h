#pragma once

#include <memory>
#include <vector>

#include "base/ownership.h"
#include "dataplane/backends/socket/event_loop.h"
#include "dataplane/backends/socket/splicer.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/wire/byte_buffer.h"

namespace tensorferry {

// Who drives a worker's sockets.
//
// The engine polls the sockets for records, under its lock. Whoever polls it also moves mid-sized
// messages, just after releasing the lock, because waking a thread would take as long as they do.
// Large ones move on a pool of "ferry-stream" threads, which start when they are first needed.
class SocketLoops : private ProgressEngine::Source {
 public:
  // A loop for streams, and what they share.
  struct StreamLoop {
    std::shared_ptr<EventLoop> loop;
    std::weak_ptr<Splicer> splicer = {};
  };

  // Neither of these may be called under the engine lock.
  static absl::StatusOr<std::unique_ptr<SocketLoops>> Create(ProgressEngine& engine);
  ~SocketLoops() override { Stop(); }
  void Stop();

  ProgressEngine& engine() const { return engine_; }
  // Its handlers and tasks run under the engine lock. Other threads post their results to it.
  const std::shared_ptr<EventLoop>& under_lock() const { return under_lock_; }
  // Returns a function for any thread. It has `method` called under the engine lock, if its owner
  // is still alive by then.
  template <typename Owner, typename... Args, typename... Bound>
  auto UnderLock(Owner& owner, void (Owner::*method)(Args...), Bound... bound) const {
    return [loop = under_lock_, weak = owner.weak_from_this(), method, bound...](auto... rest) {
      loop->Post([weak, method, bound..., ... rest = std::move(rest)]() mutable {
        if (const auto alive = weak.lock()) ((*alive).*method)(bound..., std::move(rest)...);
      });
    };
  }
  // For a handler of that loop to read into.
  MutableBytes scratch() REQUIRES_ENGINE;

  // While the result of Open lives, the poller drives its loop. Polling a worker that has no TCP
  // link thus makes no system call.
  using Use = Guard<struct SocketLoopsTag>;
  Use Open() REQUIRES_ENGINE;
  StreamLoop& polled() REQUIRES_ENGINE { return polled_; }
  // Consecutive numbers give different threads. If none can start, this is polled().
  StreamLoop& InPool(size_t number) REQUIRES_ENGINE;
  void Post(EventLoop& loop, EventLoop::Task task) REQUIRES_ENGINE;

 private:
  class PolledLoopWatcher;

  explicit SocketLoops(ProgressEngine& engine) : engine_(engine) {}

  bool Poll() override REQUIRES_ENGINE;
  std::optional<int> Arm() override REQUIRES_ENGINE;
  void RunPolledAfterUnlock() REQUIRES_ENGINE;

  ProgressEngine& engine_;
  std::shared_ptr<EventLoop> under_lock_;
  StreamLoop polled_;
  std::shared_ptr<PolledLoopWatcher> watcher_;
  std::vector<StreamLoop> pool_;
  ByteBuffer scratch_ GUARDED_BY_ENGINE;
  int uses_ GUARDED_BY_ENGINE = 0;
  // Shared with deferred work, which may outlive this.
  const std::shared_ptr<bool> polled_is_due_ = std::make_shared<bool>(false);
  bool running_ = false;
};

}  // namespace tensorferry
