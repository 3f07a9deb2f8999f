#include "dataplane/backends/socket/socket_loops.h"

#include <sys/epoll.h>

#include <algorithm>

#include "base/status.h"
#include "base/usable_cores.h"
#include "dataplane/backends/socket/protocol.h"

namespace tensorferry {

class SocketLoops::PolledLoopWatcher : public EventLoop::Handler {
 public:
  explicit PolledLoopWatcher(SocketLoops& loops) : loops_(loops) {}

  void OnReady(uint32_t /*events*/) override {
    loops_.engine_.AssertLocked();
    loops_.RunPolledAfterUnlock();
  }

 private:
  SocketLoops& loops_;
};

absl::StatusOr<std::unique_ptr<SocketLoops>> SocketLoops::Create(ProgressEngine& engine) {
  std::unique_ptr<SocketLoops> loops(new SocketLoops(engine));
  FERRY_ASSIGN_OR_RETURN(loops->under_lock_, EventLoop::Create());
  FERRY_ASSIGN_OR_RETURN(loops->polled_.loop, EventLoop::Create());
  loops->watcher_ = std::make_shared<PolledLoopWatcher>(*loops);
  loops->pool_.resize(std::clamp<size_t>(UsableCores(), 2, kMaxPoolStreams));
  const ProgressEngine::Lock lock(engine);
  engine.Add(loops.get());
  loops->running_ = true;
  return loops;
}

void SocketLoops::Stop() {
  if (!std::exchange(running_, false)) return;
  {
    const ProgressEngine::Lock lock(engine_);
    engine_.Remove(this);
    under_lock_->Stop();
  }
  polled_.loop->Stop();
  for (const StreamLoop& each : pool_) {
    if (each.loop != nullptr) each.loop->Stop();
  }
}

MutableBytes SocketLoops::scratch() {
  return scratch_.empty() ? scratch_.Extend(2 * kMaxPacketSize) : scratch_.bytes();
}

SocketLoops::Use SocketLoops::Open() {
  ++uses_;
  // If this fails, so does watching the link's own socket.
  under_lock_->Watch(*watcher_, polled_.loop->fd(), EPOLLIN).IgnoreError();
  return Use([this]() REQUIRES_ENGINE {
    if (--uses_ > 0) return;
    under_lock_->Forget(*watcher_);
    RunPolledAfterUnlock();  // For the last streams, which have been told to end.
  });
}

SocketLoops::StreamLoop& SocketLoops::InPool(size_t number) {
  StreamLoop& chosen = pool_[number % pool_.size()];
  if (chosen.loop != nullptr) return chosen;
  absl::StatusOr<std::shared_ptr<EventLoop>> loop = EventLoop::Create();
  if (!loop.ok() || !(*loop)->StartThread("ferry-stream").ok()) return polled_;
  chosen.loop = *std::move(loop);
  return chosen;
}

void SocketLoops::Post(EventLoop& loop, EventLoop::Task task) {
  const bool is_polled = &loop == polled_.loop.get();
  loop.Post(std::move(task), /*wake=*/!is_polled);
  if (is_polled) RunPolledAfterUnlock();
}

bool SocketLoops::Poll() {
  if (engine_.draining()) under_lock_->PollAllNext();
  return under_lock_->Poll();
}

std::optional<int> SocketLoops::Arm() {
  under_lock_->FindWorkNext();
  return under_lock_->fd();
}

void SocketLoops::RunPolledAfterUnlock() {
  if (std::exchange(*polled_is_due_, true)) return;
  engine_.Defer([&engine = engine_, due = polled_is_due_, loop = polled_.loop]() REQUIRES_ENGINE {
    *due = false;
    engine.AfterUnlock([loop] { loop->RunOnce(/*timeout_ms=*/0); });
  });
}

}  // namespace tensorferry
