#include "control/rpc/rpc_channel.h"

#include <grpc/support/sync.h>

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

absl::Status CheckServingUser(const HostPort& server) {
  FERRY_ASSIGN_OR_RETURN(SocketOwners owners, SocketOwners::Open());
  return owners.CheckListener(server);
}

// Returns `address` in numeric form if it is on loopback, and an error if it does not resolve.
absl::StatusOr<std::optional<HostPort>> OnLoopback(const std::string& address) {
  FERRY_ASSIGN_OR_RETURN(const HostPort parsed, HostPort::Parse(address, 0));
  FERRY_ASSIGN_OR_RETURN(HostPort numeric, Resolve(parsed));
  std::string& host = numeric.host;
  host = PlainHost(host);
  if (IsWildcard(host)) host = host == "::" ? "::1" : "127.0.0.1";  // As the kernel takes it.
  if (!IsLoopback(host)) return std::nullopt;
  // Resolve prefers IPv4, but a server or tunnel on localhost may have only IPv6.
  const HostPort ipv6{"::1", numeric.port};
  const bool only_ipv6 = parsed.host == "localhost" &&
                         absl::IsUnavailable(CheckServingUser(numeric)) &&
                         CheckServingUser(ipv6).ok();
  return only_ipv6 ? ipv6 : numeric;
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

RpcChannel OpenChannel(const std::string& address, const Trust& trust, KeepAlive keep_alive) {
  grpc::ChannelArguments arguments;
  // A cluster's http_proxy is meant for the internet.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Otherwise a new channel would inherit an old one's failure and back-off.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetMaxReceiveMessageSize(1 << 30);
  if (keep_alive == KeepAlive::kYes) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMs);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepAliveMs);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  const std::shared_ptr<grpc::ChannelCredentials> credentials = trust.ForChannel(arguments);
  const auto local = trust.checks_serving_user() ? OnLoopback(address) : std::optional<HostPort>();
  const std::optional<HostPort> checked = local.value_or(std::nullopt);
  const auto vetoed = std::make_shared<std::atomic<bool>>(false);
  // The check precedes every connection, since another user may take a stopped server's port.
  SetConnectHook(arguments, [address, local, vetoed](int socket) {
    CloseInChildren(socket);
    // A name that did not resolve at first may have turned out to be on loopback.
    const auto server = local.ok() ? local : OnLoopback(address);
    const bool allowed = server.ok() && (!server->has_value() || CheckServingUser(**server).ok());
    *vetoed = !allowed;
    return allowed;
  });
  // The scheme keeps a host named "unix" or "xds" from being read as one. gRPC dials the checked
  // address and no other that the name has.
  const std::string target = "dns:///" + (checked ? checked->ToString() : address);
  return {grpc::CreateCustomChannel(target, credentials, arguments), checked, vetoed};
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
