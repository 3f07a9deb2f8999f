#include "dataplane/backends/socket/tls_socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/net/network.h"
#include "base/status.h"

namespace tensorferry {
namespace {

// Ours take under 2 KiB, or 3 with a post-quantum key share.
constexpr size_t kMaxHandshakeBytes = 8 << 10;
constexpr size_t kMaxRecordPlaintext = 16 << 10;

// Null if OpenSSL cannot make it. It has no certificates, so only a pre-shared key can succeed.
SSL_CTX* SharedTlsContext() {
  static SSL_CTX* const context = []() -> SSL_CTX* {
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);  // Our threads may outlast main.
    SSL_CTX* made = SSL_CTX_new(TLS_method());
    if (made == nullptr || SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") != 1) {
      return nullptr;
    }
    // A ticket would follow the handshake, where a socket in clear has other bytes.
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(made, SSL_MODE_RELEASE_BUFFERS);
    return made;
  }();
  return context;
}

absl::Status ErrorOfSocket(int error) {
  const std::string text = std::generic_category().message(error);
  return error == ETIMEDOUT ? absl::DeadlineExceededError(text) : absl::UnavailableError(text);
}

}  // namespace

absl::Status SocketError() {
  return errno == EAGAIN || errno == EINTR ? absl::OkStatus() : ErrorOfSocket(errno);
}

absl::Status ConnectionClosed() { return absl::UnavailableError("its connection closed"); }

TlsSocket::TlsSocket(FileDescriptor socket, std::string identity, KeyOf key_of)
    : socket_(std::move(socket)),
      identity_(std::move(identity)),
      key_of_(std::move(key_of)),
      tls_(SharedTlsContext() != nullptr ? SSL_new(SharedTlsContext()) : nullptr, SSL_free) {}

TlsSocket::~TlsSocket() = default;

absl::StatusOr<std::unique_ptr<TlsSocket>> TlsSocket::Create(FileDescriptor socket,
                                                             std::string identity, KeyOf key_of) {
  // OpenSSL's own would raise SIGPIPE, and make a system call for every 16 KiB.
  static BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "tensorferry");
    if (made == nullptr) return made;
    BIO_meth_set_read(made, OnTlsRead);
    BIO_meth_set_write(made, OnTlsWrite);
    BIO_meth_set_ctrl(made,
                      [](BIO*, int what, long, void*) { return long{what == BIO_CTRL_FLUSH}; });
    return made;
  }();
  std::unique_ptr<TlsSocket> made(
      new TlsSocket(std::move(socket), std::move(identity), std::move(key_of)));
  SSL* tls = made->tls_.get();
  BIO* bio = tls != nullptr && method != nullptr ? BIO_new(method) : nullptr;
  if (bio == nullptr) {
    ERR_clear_error();
    return absl::ResourceExhaustedError("OpenSSL cannot set up TLS 1.3");
  }
  BIO_set_data(bio, made.get());
  BIO_set_init(bio, 1);
  SSL_set_bio(tls, bio, bio);
  made->SetOption(IPPROTO_TCP, TCP_NODELAY, 1);
  if (made->identity_.empty()) {
    SSL_set_psk_server_callback(tls,
                                [](SSL* own, const char* name, unsigned char* key, unsigned room) {
                                  return Of(own).CopyKey(name != nullptr ? name : "", key, room);
                                });
    SSL_set_accept_state(tls);
    return made;
  }
  SSL_set_psk_client_callback(tls, [](SSL* own, const char*, char* name, unsigned name_room,
                                      unsigned char* key, unsigned room) {
    const std::string ours = Of(own).identity_;
    name[ours.copy(name, name_room - 1)] = '\0';
    return Of(own).CopyKey(ours, key, room);
  });
  SSL_set_verify(tls, SSL_VERIFY_PEER, nullptr);  // It trusts no certificate.
  SSL_set_connect_state(tls);
  return made;
}

TlsSocket& TlsSocket::Of(SSL* tls) {
  return *static_cast<TlsSocket*>(BIO_get_data(SSL_get_rbio(tls)));
}

unsigned TlsSocket::CopyKey(std::string_view identity, unsigned char* to, unsigned room) {
  const std::string key = key_of_(identity);
  if (key.empty() || key.size() > room) return 0;
  identity_ = identity;
  return key.copy(reinterpret_cast<char*>(to), room);
}

int TlsSocket::OnTlsRead(BIO* bio, char* to, int size) {
  TlsSocket& self = *static_cast<TlsSocket*>(BIO_get_data(bio));
  BIO_clear_retry_flags(bio);
  absl::StatusOr<size_t> count =
      self.may_receive_ ? self.Receive(std::as_writable_bytes(std::span(to, size))) : 0;
  if (count.ok() && !self.is_established_ && (self.handshake_bytes_ += *count) > kMaxHandshakeBytes)
    count = absl::UnavailableError("its TLS handshake is too long");
  if (count.ok() && *count > 0) return static_cast<int>(*count);
  self.failure_ = count.status();
  self.lacked_bytes_ = count.ok();
  if (count.ok()) BIO_set_retry_read(bio);
  return -1;
}

int TlsSocket::OnTlsWrite(BIO* bio, const char* from, int size) {
  static_cast<TlsSocket*>(BIO_get_data(bio))->unsent_.Append(std::as_bytes(std::span(from, size)));
  return size;
}

absl::Status TlsSocket::TlsOutcome() {
  if (std::exchange(lacked_bytes_, false)) return absl::OkStatus();
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  failure_.Update(Error(absl::StatusCode::kUnavailable, "TLS failed: ",
                        reason != nullptr ? reason : "the other end has closed it"));
  return failure_;
}

absl::StatusOr<bool> TlsSocket::Handshake() {
  if (!is_established_) {
    is_established_ = SSL_do_handshake(tls_.get()) == 1;
    if (!is_established_) FERRY_RETURN_IF_ERROR(TlsOutcome());
  }
  if (is_established_ && SSL_session_reused(tls_.get()) != 1)
    return absl::UnavailableError("it does not have the link's key");
  FERRY_ASSIGN_OR_RETURN(const bool flushed, Flush());
  return is_established_ && flushed;
}

void TlsSocket::StayEncrypted(size_t read_buffer_size, uint64_t bytes_for_each_key) {
  bytes_for_each_key_ = bytes_for_each_key;
  SSL_set_default_read_buffer_len(tls_.get(), read_buffer_size);
  SSL_set_read_ahead(tls_.get(), 1);
}

void TlsSocket::GoOnInClear() { tls_.reset(); }

absl::StatusOr<size_t> TlsSocket::Receive(MutableBytes to) {
  const ssize_t count = recv(fd(), to.data(), to.size(), MSG_DONTWAIT);
  if (count > 0) return count;
  FERRY_RETURN_IF_ERROR(count == 0 ? ConnectionClosed() : SocketError());
  return 0;
}

absl::StatusOr<size_t> TlsSocket::Read(MutableBytes to, bool only_buffered) {
  if (!encrypted()) return only_buffered ? 0 : Receive(to);
  if (only_buffered && SSL_has_pending(tls_.get()) == 0) return 0;
  may_receive_ = !only_buffered;
  lacked_bytes_ = false;
  size_t count = 0;
  if (SSL_read_ex(tls_.get(), to.data(), to.size(), &count) != 1)
    FERRY_RETURN_IF_ERROR(TlsOutcome());
  return count;
}

absl::Status TlsSocket::Queue(Bytes bytes) {
  if (!encrypted()) {
    unsent_.Append(bytes);
    return absl::OkStatus();
  }
  // The limit is on records, however short.
  encrypted_with_key_ += std::max(bytes.size(), kMaxRecordPlaintext);
  if (encrypted_with_key_ > bytes_for_each_key_) {
    encrypted_with_key_ = 0;
    SSL_key_update(tls_.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
  }
  size_t count = 0;
  lacked_bytes_ = false;
  return SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &count) == 1 ? absl::OkStatus()
                                                                           : TlsOutcome();
}

absl::StatusOr<bool> TlsSocket::Flush(bool more) {
  if (!has_unsent()) return true;
  const Bytes rest = unsent_.bytes().subspan(sent_);
  const ssize_t count =
      send(fd(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL | (more ? MSG_MORE : 0));
  if (count < 0) FERRY_RETURN_IF_ERROR(SocketError());
  sent_ += std::max<ssize_t>(count, 0);
  if (has_unsent()) return false;
  unsent_.clear();
  sent_ = 0;
  return true;
}

absl::Status TlsSocket::Send(Bytes head, Bytes body) {
  std::array<std::byte, 4096> joined;
  if (head.size() + body.size() <= joined.size()) {  // One TLS record, or the quicker system call.
    std::copy(body.begin(), body.end(), std::copy(head.begin(), head.end(), joined.begin()));
    head = Bytes(joined).first(head.size() + std::exchange(body, {}).size());
  }
  if (!encrypted() && !has_unsent()) {
    std::array<iovec, 2> parts = {{{const_cast<std::byte*>(head.data()), head.size()},
                                   {const_cast<std::byte*>(body.data()), body.size()}}};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    constexpr int kFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
    const ssize_t count = body.empty() ? send(fd(), head.data(), head.size(), kFlags)
                                       : sendmsg(fd(), &message, kFlags);
    if (count < 0) FERRY_RETURN_IF_ERROR(SocketError());
    const size_t taken = std::max<ssize_t>(count, 0);
    body = body.subspan(taken - std::min(taken, head.size()));
    head = head.subspan(std::min(taken, head.size()));
  }
  for (const Bytes part : {head, body}) {
    if (!part.empty()) FERRY_RETURN_IF_ERROR(Queue(part));
  }
  FERRY_ASSIGN_OR_RETURN(const bool flushed, Flush());
  if (flushed && unsent_.capacity() > joined.size()) unsent_ = {};  // The link may now stay idle.
  return absl::OkStatus();
}

void TlsSocket::SetOption(int level, int name, int value) const {
  setsockopt(fd(), level, name, &value, sizeof(value));
}

void TlsSocket::StopPacingWithinHost() const {
  constexpr std::string_view kAlwaysAllowed = "reno";
  const std::string peer = RemoteAddress(fd()).host;
  if (IsLoopback(peer) || peer == LocalAddress(fd()).host)
    setsockopt(fd(), IPPROTO_TCP, TCP_CONGESTION, kAlwaysAllowed.data(), kAlwaysAllowed.size());
}

void TlsSocket::Abort() const { ResetConnection(fd()); }

absl::Status TlsSocket::Failure() const {
  int error = 0;
  socklen_t size = sizeof(error);
  getsockopt(fd(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error != 0 ? ErrorOfSocket(error) : ConnectionClosed();
}

TlsSocket::Traffic TlsSocket::traffic() const {
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return {};
  int undelivered = 0;
  ioctl(fd(), TIOCOUTQ, &undelivered);
  using std::chrono::milliseconds;
  return {std::chrono::microseconds(info.tcpi_rtt), milliseconds(info.tcpi_last_data_recv),
          milliseconds(std::min(info.tcpi_last_data_recv, info.tcpi_last_ack_recv)),
          info.tcpi_unacked > 0 ? static_cast<size_t>(undelivered) : 0};
}

}  // namespace tensorferry
