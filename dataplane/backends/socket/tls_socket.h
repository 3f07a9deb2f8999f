#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "base/system.h"
#include "dataplane/wire/byte_buffer.h"

struct bio_st;
struct ssl_st;

namespace tensorferry {

// A TCP socket that never blocks. It begins with a TLS 1.3 handshake on a pre-shared key, and then
// goes on encrypted or in clear. One thread uses it at a time, except where noted.
class TlsSocket {
 public:
  // The key for an identity; empty if there is none.
  using KeyOf = std::function<std::string(std::string_view identity)>;

  // RFC 8446 allows AES-GCM about 360 GiB with one key, and OpenSSL does not count them.
  static constexpr uint64_t kMaxBytesWithOneKey = uint64_t{64} << 30;

  // With an identity it is the client, and without one the server.
  static absl::StatusOr<std::unique_ptr<TlsSocket>> Create(FileDescriptor socket,
                                                           std::string identity, KeyOf key_of);
  ~TlsSocket();

  // Goes on with the handshake, and returns whether it is over.
  absl::StatusOr<bool> Handshake();
  // On a server, empty until the client has named one that has a key.
  const std::string& identity() const { return identity_; }
  // One of these follows the handshake.
  void StayEncrypted(size_t read_buffer_size, uint64_t bytes_for_each_key = kMaxBytesWithOneKey);
  void GoOnInClear();
  bool encrypted() const { return tls_ != nullptr; }

  // 0 if nothing has come, and an error at the end of the stream. TLS reads ahead, so before
  // waiting for the socket, read until this gives 0; `only_buffered` then saves the system call.
  absl::StatusOr<size_t> Read(MutableBytes to, bool only_buffered = false);
  // Adds to the bytes that Flush sends.
  absl::Status Queue(Bytes bytes);
  // Whether the kernel has taken all of them. With `more`, it may wait for the bytes that follow.
  absl::StatusOr<bool> Flush(bool more = false);
  // Both, but in clear it copies only what the kernel does not take.
  absl::Status Send(Bytes head, Bytes body);
  bool has_unsent() const { return sent_ < unsent_.size(); }

  // Any thread may call these.

  int fd() const { return socket_.get(); }
  void SetOption(int level, int name, int value) const;
  // Within one host there is no network to be fair to, and BBR's timers cost a fifth of the speed.
  void StopPacingWithinHost() const;
  // Resets the connection, so that the kernel drops what it has yet to send.
  void Abort() const;
  // The error that the kernel has noted, or else that the connection has closed.
  absl::Status Failure() const;
  struct Traffic {
    Nanos round_trip = {};
    Nanos since_data = Nanos::max();
    Nanos since_anything = Nanos::max();  // Acknowledgements count too.
    size_t on_their_way = 0;  // Bytes that wait for the network, rather than for the peer to read.
  };
  Traffic traffic() const;

 private:
  TlsSocket(FileDescriptor socket, std::string identity, KeyOf key_of);

  static TlsSocket& Of(ssl_st* tls);
  static int OnTlsRead(bio_st* bio, char* to, int size);
  static int OnTlsWrite(bio_st* bio, const char* from, int size);
  unsigned CopyKey(std::string_view identity, unsigned char* to, unsigned room);
  absl::StatusOr<size_t> Receive(MutableBytes to);
  // After a call to OpenSSL that did not succeed. OK if it only lacked bytes.
  absl::Status TlsOutcome();

  const FileDescriptor socket_;
  std::string identity_;
  KeyOf key_of_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  bool is_established_ = false;
  size_t handshake_bytes_ = 0;
  uint64_t bytes_for_each_key_ = 0;
  uint64_t encrypted_with_key_ = 0;

  // Between a call to OpenSSL and its callbacks.
  bool may_receive_ = true;
  bool lacked_bytes_ = false;
  absl::Status failure_;

  ByteBuffer unsent_;
  size_t sent_ = 0;
};

// The error of a call on a socket, from errno. OK if the call only would have blocked.
absl::Status SocketError();
absl::Status ConnectionClosed();

}  // namespace tensorferry
