#include "control/rpc.h"

#include "base/status.h"
#include "base/text.h"
#include "control/reply.h"

namespace tensorferry {
namespace {

// Statuses travel in headers, of which gRPC takes 8 KiB.
constexpr size_t kLongestStatus = 2000;

// A google.rpc.Status with only an unknown field, which is what other clients expect here.
constexpr char kServerMark[] = "\x78\x01";

}  // namespace

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Trust& trust,
                                           KeepAlive keep_alive) {
  grpc::ChannelArguments arguments;
  // A cluster's http_proxy is meant for the internet.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Or a new channel would inherit an old one's failure and back-off.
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
  // The scheme keeps a host named "unix" or "xds" from being read as one.
  return grpc::CreateCustomChannel("dns:///" + address, credentials, arguments);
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
          std::string(status.message().substr(0, kLongestStatus)), kServerMark};
}

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.ok()) return absl::OkStatus();
  return RemoteError(status.error_code(), Printable(status.error_message()));
}

bool CameFromServer(const grpc::Status& status) { return status.error_details() == kServerMark; }

}  // namespace tensorferry
