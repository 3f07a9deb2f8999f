#include "control/rpc/rpc_channel.h"

#include <fcntl.h>
#include <grpc/support/sync.h>
#include <sys/socket.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

#include "base/mutex.h"
#include "base/net/child_sockets.h"
#include "base/net/network.h"
#include "base/status.h"
#include "base/text.h"
#include "control/rpc/reply.h"
#include "control/security/socket_owners.h"

namespace tensorferry {
namespace {

// Statuses travel in headers, of which gRPC takes 8 KiB.
constexpr size_t kMaxStatusSize = 2000;

// Marks the errors that our handlers return. It parses as a google.rpc.Status with one unknown
// field, since other clients expect that type in the details.
constexpr char kServerMark[] = "\x78\x01";

// SetSocketMutator is public, but gRPC does not install the header of its argument. These have the
// layout of grpc_socket_mutator and its table of functions.
struct Mutator;

struct MutatorCalls {
  bool (*mutate)(int socket, Mutator* self);
  int (*compare)(Mutator* a, Mutator* b);
  void (*destroy)(Mutator* self);
  void* mutate_with_usage;  // If null, gRPC calls the first.
};

struct Mutator {
  const MutatorCalls* calls;
  gpr_refcount references;
  std::function<bool(int)>* hook;  // Ours, after gRPC's part.
};
static_assert(std::is_standard_layout_v<Mutator>);

constexpr MutatorCalls kCalls = {
    [](int socket, Mutator* self) { return (*self->hook)(socket); },
    [](Mutator* a, Mutator* b) { return std::less()(a, b) ? -1 : static_cast<int>(a != b); },
    [](Mutator* self) {
      delete self->hook;
      delete self;
    },
    nullptr};

// Has a channel call `hook` with each new socket. If it returns false, that attempt to connect
// fails.
void SetConnectHook(grpc::ChannelArguments& arguments, std::function<bool(int socket)> hook) {
  auto* mutator = new Mutator{&kCalls, {}, new std::function(std::move(hook))};
  gpr_ref_init(&mutator->references, 1);
  arguments.SetSocketMutator(reinterpret_cast<grpc_socket_mutator*>(mutator));
}

// The socket of a channel's latest attempt to connect. gRPC owns it, and may have closed it.
class LatestSocket {
 public:
  void Set(int socket) {
    const MutexLock lock(mutex_);
    socket_ = socket;
    inode_ = SocketInode(socket);
  }

  // Keeps it open for the caller. Invalid if it has been closed.
  FileDescriptor Duplicate() const {
    const MutexLock lock(mutex_);
    if (inode_ == 0 || SocketInode(socket_) != inode_) return {};
    FileDescriptor copy(fcntl(socket_, F_DUPFD_CLOEXEC, 0));
    return SocketInode(copy.get()) == inode_ ? std::move(copy) : FileDescriptor();
  }

 private:
  mutable Mutex mutex_;
  int socket_ ABSL_GUARDED_BY(mutex_) = -1;
  uint64_t inode_ ABSL_GUARDED_BY(mutex_) = 0;
};

// gRPC 1.51 never closes a connection whose server first answers after the channel is gone. So this
// ends one that is not ready when the channel's last user leaves.
struct ConnectionGuard {
  ~ConnectionGuard() {
    const FileDescriptor socket = latest->Duplicate();
    if (!socket.valid() || channel->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_READY)
      return;
    // A server logs a reset that comes while it accepts, so reset only to drop its unread answer.
    shutdown(socket.get(), SHUT_RDWR);
    if (char byte = 0; recv(socket.get(), &byte, 1, MSG_PEEK | MSG_DONTWAIT) > 0)
      ResetConnection(socket.get());
  }

  std::shared_ptr<grpc::Channel> channel;
  const std::shared_ptr<LatestSocket> latest = std::make_shared<LatestSocket>();
};

absl::Status CheckServingUser(const HostPort& server) {
  FERRY_ASSIGN_OR_RETURN(SocketOwners owners, SocketOwners::Open());
  return owners.CheckListener(server);
}

// Returns the loopback address that a numeric one leads to, if any.
std::optional<HostPort> OnLoopback(const HostPort& address) {
  std::string host = PlainHost(address.host);
  if (IsWildcard(host)) host = host == "::" ? "::1" : "127.0.0.1";  // As the kernel takes it.
  if (!IsLoopback(host)) return std::nullopt;
  return HostPort{host, address.port};
}

// A gRPC target has one family, so in a mixed list IPv4 addresses take their IPv6 form.
std::string TargetOf(const std::vector<HostPort>& addresses) {
  const auto is_ipv6 = [](const HostPort& address) { return absl::StrContains(address.host, ':'); };
  const bool any_ipv6 = std::ranges::any_of(addresses, is_ipv6);
  std::vector<std::string> parts;
  for (HostPort address : addresses) {
    if (any_ipv6 && !is_ipv6(address)) address.host.insert(0, "::ffff:");
    parts.push_back(absl::StrReplaceAll(address.ToString(), {{"%", "%25"}}));
  }
  return absl::StrCat(any_ipv6 ? "ipv6:" : "ipv4:", absl::StrJoin(parts, ","));
}

}  // namespace

absl::Status RpcChannel::Explain(const grpc::Status& status) const {
  if (!checked || status.ok() || CameFromServer(status)) return FromGrpc(status);
  // gRPC hides the hook's reason, and a call that waited for a connection only times out.
  const bool by_hook = WasVetoed(status);
  if (by_hook || status.error_code() == grpc::DEADLINE_EXCEEDED) {
    absl::Status cause = CheckServingUser(*checked);
    if (absl::IsUnauthenticated(cause) || (by_hook && !cause.ok())) return cause;
  }
  if (by_hook) return absl::UnavailableError("Connection refused");  // It has started since.
  return FromGrpc(status);
}

RpcRoute ChooseRoute(const HostPort& server, std::vector<HostPort> found, const Trust& trust) {
  if (!trust.checks_serving_user()) return {std::move(found)};
  // The connect hook is not told which address gRPC dials, so one on loopback must be the only one.
  const std::optional<HostPort> local = OnLoopback(found.front());
  if (!local) {
    std::erase_if(found, [](const HostPort& address) { return OnLoopback(address).has_value(); });
    return {std::move(found)};
  }
  // IPv4 comes first, but a server or tunnel on localhost may have only IPv6.
  const HostPort ipv6{"::1", local->port};
  const bool only_ipv6 = server.host == "localhost" &&
                         absl::IsUnavailable(CheckServingUser(*local)) &&
                         CheckServingUser(ipv6).ok();
  return {.addresses = {only_ipv6 ? ipv6 : *local}, .checks_user = true};
}

RpcChannel OpenChannel(const HostPort& server, const RpcRoute& route, const Trust& trust,
                       KeepAlive keep_alive) {
  grpc::ChannelArguments arguments;
  // A cluster's http_proxy is meant for the internet.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Otherwise a new channel would inherit an old one's failure and back-off.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetMaxReceiveMessageSize(1 << 30);
  if (keep_alive == KeepAlive::kYes) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepAliveMs);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  const std::shared_ptr<grpc::ChannelCredentials> credentials = trust.ForChannel(server, arguments);
  std::optional<HostPort> checked;
  if (route.checks_user) checked = route.addresses.front();
  const auto vetoed = std::make_shared<std::atomic<bool>>(false);
  const auto guard = std::make_shared<ConnectionGuard>();
  // The check precedes every connection, since another user may take a stopped server's port.
  SetConnectHook(arguments, [checked, vetoed, latest = guard->latest](int socket) {
    CloseInChildren(socket);
    latest->Set(socket);
    const bool allowed = !checked || CheckServingUser(*checked).ok();
    *vetoed = !allowed;
    return allowed;
  });
  guard->channel = grpc::CreateCustomChannel(TargetOf(route.addresses), credentials, arguments);
  return {guard->channel, checked, vetoed, guard};
}

void SetDeadline(grpc::ClientContext& context, Instant deadline) {
  if (deadline < kNever)
    context.set_deadline(std::chrono::system_clock::now() + (deadline - Now()));
}

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  // Unmarked, so that the caller tries again as if the connection had broken.
  if (status == MasterStopping()) return {grpc::UNAVAILABLE, std::string(status.message())};
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxStatusSize)), kServerMark};
}

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.ok()) return absl::OkStatus();
  return RemoteError(status.error_code(), Printable(status.error_message()));
}

bool CameFromServer(const grpc::Status& status) { return status.error_details() == kServerMark; }

}  // namespace tensorferry
