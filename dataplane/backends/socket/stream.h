#pragma once

#include <functional>
#include <memory>

#include "dataplane/backends/socket/event_loop.h"
#include "dataplane/backends/socket/tls_socket.h"

namespace tensorferry {

// One end of a socket that carries large messages one way. It runs in its loop, never under the
// engine lock. Its loop and its SocketCarrier share it.
class Stream : public EventLoop::Handler {
 public:
  // Called in the loop. DATA_LOSS if the peer broke the protocol.
  using OnEnded = std::function<void(std::shared_ptr<Stream>, const absl::Status&)>;

  struct Setup {
    std::unique_ptr<TlsSocket> socket;
    EventLoop& loop;
    std::shared_ptr<EventLoop> under_lock;  // For its results.
    OnEnded on_end;
  };

  // Any thread may use these. To end the stream from another, abort its socket.
  const TlsSocket& socket() const { return *socket_; }
  EventLoop& loop() const { return loop_; }

  // In the loop. With no events, it begins, or looks for new work.
  void OnReady(uint32_t events) final;
  void End(const absl::Status& status);

 protected:
  // A turn moves about this much, so that the loop's other streams and tasks get theirs.
  size_t turn_size() const { return socket_->encrypted() ? 256 << 10 : 1 << 20; }

  explicit Stream(Setup setup)
      : socket_(std::move(setup.socket)),
        loop_(setup.loop),
        under_lock_(std::move(setup.under_lock)),
        on_end_(std::move(setup.on_end)) {}

  // Returns whether it waits for room in the socket.
  virtual absl::StatusOr<bool> TakeTurn(bool readable) = 0;
  virtual void OnEnd() = 0;

  const std::unique_ptr<TlsSocket> socket_;
  EventLoop& loop_;
  const std::shared_ptr<EventLoop> under_lock_;

 private:
  OnEnded on_end_;  // Null once it has ended.
};

}  // namespace tensorferry
