#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "base/mutex.h"
#include "base/net/network.h"

namespace tensorferry {

// Accepts connections for the RpcServer that owns it, on the "ferry-accept" thread. gRPC's own
// listener stops for good when one accept fails, and lets idle connections take every descriptor.
class Acceptor {
 public:
  // The receiver takes ownership of `connection`.
  using Receiver = std::function<void(int listener, int connection)>;

  // `address` is numeric. Connections wait until Start.
  static absl::StatusOr<std::unique_ptr<Acceptor>> Listen(const HostPort& address);
  explicit Acceptor(FileDescriptor listener);
  ~Acceptor() { Stop(); }

  int port() const { return BoundPort(listener_); }
  absl::Status Start(const Receiver& receiver);
  void Stop();
  // A call from `peer` was admitted, so its connection is never closed to make room. Any thread may
  // call it.
  void NoteAdmitted(const HostPort& peer);

 private:
  struct Unadmitted {
    // A duplicate, since gRPC may close its own descriptor at any time.
    FileDescriptor socket;
    HostPort peer;
    Instant since;
  };
  using Connections = std::map<uint64_t, Unadmitted>;

  void Run(const Receiver& receiver);
  // These two return false if there is no room, or none could be made.
  bool AcceptOne(const Receiver& receiver);
  bool CloseOldest();
  void Watch(FileDescriptor socket);
  Connections::iterator Forget(Connections::iterator connection)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const FileDescriptor listener_;
  const FileDescriptor stop_;
  const FileDescriptor hang_ups_;  // An epoll set of the sockets in unadmitted_.
  Instant warned_at_{};

  Mutex mutex_;
  Connections unadmitted_ ABSL_GUARDED_BY(mutex_);  // By the order of their arrival.
  uint64_t arrivals_ ABSL_GUARDED_BY(mutex_) = 0;

  std::jthread thread_;
};

}  // namespace tensorferry
