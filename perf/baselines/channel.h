// The ways to move bytes over one connection, which they do not own.
#pragma once

#include <memory>

#include "perf/baselines/sockets.h"

namespace tensorferry::baselines {

// By itself, plain send and recv.
class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}
  virtual ~Channel() = default;

  // The kernel may read the bytes until the other end has them all.
  virtual void Send(std::span<const std::byte> bytes) { SendAll(socket_, bytes); }
  // Returns false if the other end hung up first.
  virtual bool Receive(std::span<std::byte> bytes) { return ReceiveAll(socket_, bytes); }

 protected:
  const int socket_;
};

// Sends with MSG_ZEROCOPY.
std::unique_ptr<Channel> MakeZeroCopyChannel(int socket);
// Sends with vmsplice and splice.
std::unique_ptr<Channel> MakeSpliceChannel(int socket);
// OpenSSL's TLS 1.3 with AES-128-GCM. It returns after the handshake.
std::unique_ptr<Channel> MakeTlsChannel(int socket, bool is_server);

}  // namespace tensorferry::baselines
