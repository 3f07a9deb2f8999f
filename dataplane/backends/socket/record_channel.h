#pragma once

#include <deque>
#include <map>
#include <memory>

#include "dataplane/backends/socket/protocol.h"
#include "dataplane/backends/socket/socket_loops.h"
#include "dataplane/backends/socket/tls_socket.h"

namespace tensorferry {

// A link's records in both directions, in order and each once. It sends on one route's socket and
// reads them all. With several routes it keeps what it has sent until that is acknowledged, and
// sends it again on another if the route fails. A SocketConnection owns it. Used under the engine
// lock.
class RecordChannel {
 public:
  class Delegate {
   public:
    virtual ~Delegate() = default;
    // False if the record is malformed.
    virtual bool OnRecord(RecordType type, Bytes body) REQUIRES_ENGINE = 0;
    // It has stopped being busy.
    virtual void OnWritable() REQUIRES_ENGINE = 0;
    // It has begun to wait for an acknowledgement, or to owe one.
    virtual void OnActive() REQUIRES_ENGINE = 0;
    // DATA_LOSS if the peer broke the protocol. The delegate must detach the route.
    virtual void OnSocketFailed(size_t route, const absl::Status& status) REQUIRES_ENGINE = 0;
  };

  RecordChannel(SocketLoops& loops, Delegate& delegate) : loops_(loops), delegate_(delegate) {}

  // Comes before the first Attach.
  void set_resends(bool resends) { resends_ = resends; }
  absl::Status Attach(size_t route, std::unique_ptr<TlsSocket> socket) REQUIRES_ENGINE;
  void Detach(size_t route) REQUIRES_ENGINE;
  void DetachAll() REQUIRES_ENGINE;
  // Null if the route has none.
  const TlsSocket* socket(size_t route) const;

  // Whether it has bytes that no socket has taken. It takes records even so.
  bool busy() const;
  // The record is `head`, which is at most a ChunkHeader, and then `body`. It keeps neither.
  void Send(RecordType type, Bytes head, Bytes body = {}) REQUIRES_ENGINE;
  bool active() const { return !kept_.empty() || unacknowledged_bytes_ > 0; }
  // On every route, so that it also shows which of them still work.
  void Acknowledge() REQUIRES_ENGINE;

 private:
  class Socket;

  bool OnRecord(const RecordHeader& header, Bytes body) REQUIRES_ENGINE;
  void SwitchTo(Socket* socket) REQUIRES_ENGINE;

  SocketLoops& loops_;
  Delegate& delegate_;
  bool resends_ = false;
  std::map<size_t, std::shared_ptr<Socket>> sockets_;
  Socket* sending_on_ = nullptr;

  uint64_t sent_ = 0;
  std::deque<ByteBuffer> kept_;  // The last records that were sent.
  uint64_t received_ = 0;
  size_t unacknowledged_bytes_ = 0;
};

}  // namespace tensorferry
