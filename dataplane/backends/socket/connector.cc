#include "dataplane/backends/socket/connector.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/exhaustion.h"
#include "base/net/admission.h"
#include "base/net/child_sockets.h"
#include "base/net/host_lookup.h"
#include "base/status.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kConnectorTick = 10ms;
// A caller has this long to name a link, and then the longer time for the rest of its handshake.
constexpr Nanos kTimeToNameLink = 2s;
constexpr Nanos kHandshakeTimeout = 10s;
// When there is no room, a caller that has named no link gives way after this long.
constexpr Nanos kTimeToKeepPlace = 100ms;
// A handshake can make OpenSSL allocate about 200 KiB.
constexpr size_t kMaxIncoming = 128;

}  // namespace

// Calls a function when its descriptor is readable.
class Connector::Watcher : public EventLoop::Handler {
 public:
  Watcher(FileDescriptor fd, std::function<void(int)> on_ready)
      : fd_(std::move(fd)), on_ready_(std::move(on_ready)) {}

  int fd() const { return fd_.get(); }
  void OnReady(uint32_t /*events*/) override { on_ready_(fd()); }

 private:
  const FileDescriptor fd_;
  const std::function<void(int)> on_ready_;
};

// One socket until its handshake is over.
class Connector::Attempt : public EventLoop::Handler {
 public:
  Attempt(Connector& connector, std::list<std::shared_ptr<Attempt>>& list, Instant began,
          std::optional<Dial> dial)
      : connector_(connector), list_(list), began_(began), dial_(std::move(dial)) {}

  void Accept(FileDescriptor socket) {
    place_ = list_.insert(list_.end(), std::static_pointer_cast<Attempt>(shared_from_this()));
    connected_ = true;
    Adopt(std::move(socket), "", [&connector = connector_](std::string_view identity) {
      return connector.Find(identity).value_or(Expected()).key;
    });
  }

  void Connect() {
    place_ = list_.insert(list_.end(), std::static_pointer_cast<Attempt>(shared_from_this()));
    IsNumeric(dial_->to.host) ? ConnectTo(dial_->to) : void(lookup_.emplace(dial_->to));
  }

  void OnReady(uint32_t events) override {
    if (!connected_ && (events & (EPOLLERR | EPOLLHUP)) != 0) return Refused(socket_->Failure());
    connected_ = true;
    const absl::StatusOr<bool> over = socket_->Handshake();
    if (!over.ok() || *over) return End(over.status());
    WatchFor(socket_->has_unsent() ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }

  void Tick(Instant now) {
    if (lookup_ && lookup_->finished().stop_requested()) {
      const auto found = std::exchange(lookup_, std::nullopt)->result();
      return found.ok() ? ConnectTo((*found)[dial_->turn % found->size()])
                        : Refused(found.status());
    }
    const Nanos allowed = !connected_     ? dial_->connect_timeout
                          : is_stranger() ? kTimeToNameLink
                                          : kHandshakeTimeout;
    if (now - began_ > allowed || (dial_ && dial_->wanted.expired()))
      End(absl::UnavailableError("it does not answer"));
  }

  bool MayGiveWay() const {
    return Now() - began_ > (is_stranger() ? kTimeToKeepPlace : kTimeToNameLink);
  }

  void End(const absl::Status& status, absl::StatusCode code = absl::StatusCode::kUnavailable) {
    const std::shared_ptr<Attempt> self = *place_;
    list_.erase(place_);
    connector_.loop_->Forget(*this);
    Socket socket = std::move(socket_);
    if (!dial_) {
      const auto expected = status.ok() ? connector_.Find(socket->identity()) : std::nullopt;
      if (!expected) return;
      const SocketHello hello = *SocketHello::Parse(socket->identity());
      expected->accepted(hello, std::move(socket));
    } else if (status.ok()) {
      dial_->done(std::move(socket));
    } else if (!dial_->wanted.expired()) {
      dial_->done(Error(code, "the data port ", dial_->to.ToString(), ": ", status.message()));
    }
  }

 private:
  bool is_stranger() const { return socket_->identity().empty(); }
  void Refused(const absl::Status& status) { End(status, absl::StatusCode::kFailedPrecondition); }

  void ConnectTo(const HostPort& numeric) {
    absl::StatusOr<FileDescriptor> socket = BeginConnecting(numeric, dial_->from_host);
    if (!socket.ok()) {
      return Refused(absl::IsResourceExhausted(socket.status()) ? ExhaustionError(EMFILE)
                                                                : socket.status());
    }
    Adopt(*std::move(socket), dial_->hello.ToText(), [key = dial_->key](auto) { return key; });
  }

  void Adopt(FileDescriptor fd, std::string identity, TlsSocket::KeyOf key_of) {
    CloseInChildren(fd.get());
    auto socket = TlsSocket::Create(std::move(fd), std::move(identity), std::move(key_of));
    if (!socket.ok()) return Refused(socket.status());
    socket_ = *std::move(socket);
    WatchFor(connected_ ? EPOLLIN : EPOLLOUT);
  }

  void WatchFor(uint32_t events) {
    if (absl::Status status = connector_.loop_->Watch(*this, socket_->fd(), events); !status.ok())
      End(status);
  }

  Connector& connector_;
  std::list<std::shared_ptr<Attempt>>& list_;
  std::list<std::shared_ptr<Attempt>>::iterator place_;
  const Instant began_;
  const std::optional<Dial> dial_;
  std::optional<HostLookup> lookup_;
  Socket socket_;
  bool connected_ = false;
};

absl::StatusOr<std::unique_ptr<Connector>> Connector::Start(std::vector<FileDescriptor> listeners) {
  std::unique_ptr<Connector> connector(new Connector);
  FERRY_ASSIGN_OR_RETURN(connector->loop_, EventLoop::Create());
  FileDescriptor timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer.valid()) return ExhaustionError(errno);
  connector->timer_ = std::make_shared<Watcher>(std::move(timer), [self = connector.get()](int fd) {
    if (uint64_t ticks = 0; read(fd, &ticks, sizeof(ticks)) > 0) self->Tick();
  });
  FERRY_RETURN_IF_ERROR(
      connector->loop_->Watch(*connector->timer_, connector->timer_->fd(), EPOLLIN));
  for (FileDescriptor& listener : listeners) {
    CloseInChildren(listener.get());
    const auto& watcher = connector->listeners_.emplace_back(std::make_shared<Watcher>(
        std::move(listener), std::bind_front(&Connector::Accept, connector.get())));
    FERRY_RETURN_IF_ERROR(connector->loop_->Watch(*watcher, watcher->fd(), EPOLLIN));
  }
  FERRY_RETURN_IF_ERROR(connector->loop_->StartThread("ferry-connect"));
  return connector;
}

void Connector::Stop() {
  if (loop_ != nullptr) loop_->Stop();
  listeners_.clear();
  timer_.reset();
  incoming_.clear();
  outgoing_.clear();
}

void Connector::Begin(Dial dial) {
  loop_->Post([this, dial = std::move(dial)]() mutable {
    KeepTicking(true);
    std::make_shared<Attempt>(*this, outgoing_, Now(), std::move(dial))->Connect();
  });
}

void Connector::Expect(uint64_t link, std::string key, OnAccepted accepted) {
  const MutexLock lock(mutex_);
  expected_[link] = {std::move(key), std::move(accepted)};
}

void Connector::Forget(uint64_t link) {
  const MutexLock lock(mutex_);
  expected_.erase(link);
}

std::optional<Connector::Expected> Connector::Find(std::string_view identity) {
  const std::optional<SocketHello> hello = SocketHello::Parse(identity);
  const MutexLock lock(mutex_);
  const auto found = hello ? expected_.find(hello->link) : expected_.end();
  return found != expected_.end() ? std::optional(found->second) : std::nullopt;
}

void Connector::Accept(int listener) {
  KeepTicking(true);
  const bool is_full = incoming_.size() >= std::min(kMaxIncoming, MaxUnadmittedConnections());
  if (is_full && !DropOldest()) return Listen(false);
  FileDescriptor socket(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (socket.valid()) {
    const Instant began = GraceBegan(socket.get());
    std::make_shared<Attempt>(*this, incoming_, began, std::nullopt)->Accept(std::move(socket));
  } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED && !DropOldest()) {
    Listen(false);  // Out of descriptors. Callers wait in the kernel's queue until the next tick.
  }
}

bool Connector::DropOldest() {
  const auto oldest = std::ranges::find_if(incoming_, &Attempt::MayGiveWay);
  if (oldest == incoming_.end()) return false;
  (*oldest)->End(absl::ResourceExhaustedError("it gave way"));
  return true;
}

void Connector::Listen(bool listen) {
  for (const auto& listener : listeners_)  // Changing a watch needs no memory, and so cannot fail.
    loop_->Watch(*listener, listener->fd(), listen ? uint32_t{EPOLLIN} : 0).IgnoreError();
}

void Connector::Tick() {
  const Instant now = Now();
  for (auto* attempts : {&incoming_, &outgoing_}) {
    for (auto next = attempts->begin(); next != attempts->end();)
      std::shared_ptr(*next++)->Tick(now);
  }
  Listen(true);
  KeepTicking(!incoming_.empty() || !outgoing_.empty());
}

void Connector::KeepTicking(bool tick) {
  if (std::exchange(ticking_, tick) == tick) return;
  const timespec period = absl::ToTimespec(absl::FromChrono(tick ? kConnectorTick : 0ns));
  const itimerspec setting = {period, period};
  timerfd_settime(timer_->fd(), 0, &setting, nullptr);
}

}  // namespace tensorferry
