#include "control/rpc/acceptor.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/exhaustion.h"
#include "base/log.h"
#include "base/net/admission.h"
#include "base/net/child_sockets.h"
#include "base/status.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// A new connection has this long to make a call, before it may be closed to make room.
constexpr Nanos kGrace = 2s;
constexpr int kRetryMs = 20;
constexpr Nanos kBetweenWarnings = 1min;
// The TCP_USER_TIMEOUT that gRPC's own listener sets.
constexpr int kUnacknowledgedMs = 20'000;
// The kernel keeps a silent connection from us for this long. So a health check that connects and
// resets never reaches gRPC, which logs an error if the reset comes while it takes the connection.
constexpr int kDeferAcceptSeconds = 1;

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Listen(const HostPort& address) {
  FERRY_ASSIGN_OR_RETURN(FileDescriptor listener, ListenOnBothFamilies(address));
  CloseInChildren(listener.get());
  setsockopt(listener.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &kDeferAcceptSeconds, sizeof(int));
  // Connections inherit these.
  const int on = 1;
  setsockopt(listener.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  setsockopt(listener.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &kUnacknowledgedMs, sizeof(int));
  auto acceptor = std::make_unique<Acceptor>(std::move(listener));
  if (!acceptor->stop_.valid() || !acceptor->hang_ups_.valid()) return ExhaustionError(errno);
  return acceptor;
}

Acceptor::Acceptor(FileDescriptor listener)
    : listener_(std::move(listener)),
      stop_(eventfd(0, EFD_CLOEXEC)),
      hang_ups_(epoll_create1(EPOLL_CLOEXEC)) {}

absl::Status Acceptor::Start(const Receiver& receiver) {
  return StartThread(thread_, "ferry-accept", [=, this](auto&) { Run(receiver); });
}

void Acceptor::Stop() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
  shutdown(listener_.get(), SHUT_RDWR);  // Callers are refused from now on.
}

void Acceptor::Run(const Receiver& receiver) {
  bool has_room = true;
  while (true) {
    std::array<pollfd, 3> watched = {{{stop_.get(), POLLIN, 0},
                                      {hang_ups_.get(), POLLIN, 0},
                                      {has_room ? listener_.get() : -1, POLLIN, 0}}};
    poll(watched.data(), watched.size(), has_room ? -1 : kRetryMs);
    if (watched[0].revents != 0) return;
    for (epoll_event event{}; epoll_wait(hang_ups_.get(), &event, 1, 0) == 1;) {
      const MutexLock lock(mutex_);
      const uint64_t arrival = event.data.u64;  // A reference to it would be misaligned.
      const auto found = unadmitted_.find(arrival);
      if (found != unadmitted_.end()) Forget(found);
    }
    has_room = watched[2].revents == 0 || AcceptOne(receiver) || CloseOldest();
  }
}

bool Acceptor::AcceptOne(const Receiver& receiver) {
  if (const MutexLock lock(mutex_); unadmitted_.size() >= MaxUnadmittedConnections()) {
    return false;
  }
  // The duplicate's number is taken first, so that no connection is accepted without one.
  FileDescriptor duplicate(fcntl(stop_.get(), F_DUPFD_CLOEXEC, 0));
  const int connection =
      duplicate.valid() ? accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)
                        : -1;
  if (connection < 0) {
    const int error = errno;
    if (error == EAGAIN || error == EINTR || error == ECONNABORTED) return true;
    if (warned_at_ == Instant() || Now() - warned_at_ > kBetweenWarnings) {
      warned_at_ = Now();
      Log(LogLevel::kWarning, "connections to port ", port(),
          " must wait: ", ExhaustionError(error).message());
    }
    return false;
  }
  if (RemoteAddress(connection).host.empty()) {  // It was reset, and gRPC would log an error.
    close(connection);
    return true;
  }
  CloseInChildren(connection);
  dup3(connection, duplicate.get(), O_CLOEXEC);
  Watch(std::move(duplicate));
  receiver(listener_.get(), connection);
  return true;
}

void Acceptor::Watch(FileDescriptor socket) {
  const MutexLock lock(mutex_);
  epoll_event event{EPOLLRDHUP, {.u64 = ++arrivals_}};
  epoll_ctl(hang_ups_.get(), EPOLL_CTL_ADD, socket.get(), &event);
  const int fd = socket.get();
  unadmitted_.emplace(arrivals_, Unadmitted{std::move(socket), RemoteAddress(fd), GraceBegan(fd)});
}

bool Acceptor::CloseOldest() {
  const MutexLock lock(mutex_);
  const auto oldest = std::ranges::min_element(
      unadmitted_, {}, [](const auto& connection) { return connection.second.since; });
  if (oldest == unadmitted_.end() || Now() - oldest->second.since < kGrace) return false;
  shutdown(oldest->second.socket.get(), SHUT_RDWR);  // gRPC sees that, and closes its own.
  Forget(oldest);
  return true;
}

void Acceptor::NoteAdmitted(const HostPort& peer) {
  const MutexLock lock(mutex_);
  for (auto next = unadmitted_.begin(); next != unadmitted_.end();) {
    const HostPort& own = next->second.peer;
    next = own.port == peer.port && own.host == peer.host ? Forget(next) : std::next(next);
  }
}

Acceptor::Connections::iterator Acceptor::Forget(Connections::iterator connection) {
  epoll_ctl(hang_ups_.get(), EPOLL_CTL_DEL, connection->second.socket.get(), nullptr);
  return unadmitted_.erase(connection);
}

}  // namespace tensorferry
