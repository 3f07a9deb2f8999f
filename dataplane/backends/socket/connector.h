#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/net/network.h"
#include "dataplane/backends/socket/event_loop.h"
#include "dataplane/backends/socket/protocol.h"
#include "dataplane/backends/socket/tls_socket.h"

namespace tensorferry {

// Dials and accepts a worker's data sockets, and takes them through their TLS handshakes, on the
// "ferry-connect" thread. Nothing else sees a caller that lacks a link's key. Any thread may call
// it, and callbacks run on its own.
class Connector {
 public:
  using Socket = std::unique_ptr<TlsSocket>;
  using OnAccepted = std::function<void(const SocketHello&, Socket)>;

  struct Dial {
    HostPort to;  // Its host may be a name.
    size_t turn;  // Which of a name's addresses to take, modulo their number.
    std::string from_host;
    SocketHello hello;
    std::string key;
    Nanos connect_timeout;
    std::weak_ptr<void> wanted;  // Once it has expired, the dial ends without a call.
    // UNAVAILABLE if it is worth trying again, and FAILED_PRECONDITION if connecting was refused.
    std::function<void(absl::StatusOr<Socket>)> done;
  };

  static absl::StatusOr<std::unique_ptr<Connector>> Start(std::vector<FileDescriptor> listeners);
  ~Connector() { Stop(); }
  void Stop();

  void Begin(Dial dial);
  // From Expect to Forget, it accepts that link's sockets.
  void Expect(uint64_t link, std::string key, OnAccepted accepted);
  void Forget(uint64_t link);

 private:
  class Attempt;
  class Watcher;
  struct Expected {
    std::string key;
    OnAccepted accepted;
  };

  Connector() = default;

  std::optional<Expected> Find(std::string_view identity);
  void Accept(int listener);
  // Whether an incoming attempt was old enough to give way.
  bool DropOldest();
  void Listen(bool listen);
  void Tick();
  void KeepTicking(bool tick);

  std::shared_ptr<EventLoop> loop_;

  // In the loop.
  std::vector<std::shared_ptr<Watcher>> listeners_;
  std::shared_ptr<Watcher> timer_;
  bool ticking_ = false;
  std::list<std::shared_ptr<Attempt>> incoming_;
  std::list<std::shared_ptr<Attempt>> outgoing_;

  Mutex mutex_;
  std::map<uint64_t, Expected> expected_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
