// Opens gRPC channels, and converts statuses. It exposes gRPC, so only control/ includes it.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include <grpcpp/grpcpp.h>

#include "base/clock.h"
#include "control/security/trust.h"

namespace tensorferry {

enum class KeepAlive { kNo, kYes };

// A gRPC channel that checks which user owns a loopback server. Any thread may use it. Keep a copy
// until each call has ended.
struct RpcChannel {
  // Like FromGrpc, but gives the cause if our check of the server's user stopped the call.
  absl::Status Explain(const grpc::Status& status) const;
  // Whether the call failed because our connect hook turned down the last attempt to connect.
  bool WasVetoed(const grpc::Status& status) const {
    return status.error_code() == grpc::UNAVAILABLE && vetoed->load();
  }

  std::shared_ptr<grpc::Channel> channel;
  std::optional<HostPort> checked;            // The server, if its user is checked.
  std::shared_ptr<std::atomic<bool>> vetoed;  // The connect hook sets it.
  std::shared_ptr<void> connection_guard;
};

// The numeric addresses that a channel tries, in order.
struct RpcRoute {
  std::vector<HostPort> addresses;
  bool checks_user = false;  // If so, there is one address, on loopback.
};

// `found` is what ResolveAll gave for `server`.
RpcRoute ChooseRoute(const HostPort& server, std::vector<HostPort> found, const Trust& trust);

// Connects on first use. With keep-alive, it drops a connection that stays silent.
RpcChannel OpenChannel(const HostPort& server, const RpcRoute& route, const Trust& trust,
                       KeepAlive keep_alive);
inline constexpr int kKeepAliveMs = 10'000;

void SetDeadline(grpc::ClientContext& context, Instant deadline);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);
// Whether our server gave this answer, rather than gRPC on its behalf.
bool CameFromServer(const grpc::Status& status);

}  // namespace tensorferry
