#include "control/rpc_server.h"

#include <pthread.h>

#include <algorithm>

#include "absl/strings/match.h"

#include "base/limits.h"
#include "base/status.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;
using Tag = std::function<void(bool)>;

// For answers that are on their way out.
constexpr Nanos kShutdownGrace = 100ms;
// An empty queue alone does not show that every socket has been read.
constexpr Nanos kLull = 1ms;

}  // namespace

absl::Status RpcServer::Start(const std::function<void()>& serve) {
  const std::lock_guard lock(lifecycle_mutex_);
  if (AwaitStop(absl::ZeroDuration())) {
    return absl::FailedPreconditionError("a server that has stopped cannot start again");
  }
  if (server_ != nullptr) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(Bind());
  serve();
  thread_ = std::thread([this] { Run(); });
  return absl::OkStatus();
}

absl::StatusOr<HostPort> RpcServer::Vet(const HostPort& address) const {
  FERRY_ASSIGN_OR_RETURN(HostPort numeric, Resolve(address));
  FERRY_RETURN_IF_ERROR(
      trust_.CheckMayListenOn(numeric.host, "listening on " + address.ToString()));
  return numeric;
}

absl::Status RpcServer::Bind() {
  FERRY_ASSIGN_OR_RETURN(const HostPort numeric, Vet(address_));
  // gRPC only logs why it could not bind.
  FERRY_RETURN_IF_ERROR(CheckCanListen(numeric));

  grpc::ServerBuilder builder;
  // Or a second master on the port would silently take half of the connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kKeepAliveMs / 2);
  builder.SetMaxReceiveMessageSize(kMaxRequestSize);
  int port = 0;
  builder.AddListeningPort(numeric.ToString(), trust_.ForServer(), &port);
  for (grpc::Service* service : services_) builder.RegisterService(service);
  if (generic_service_ != nullptr) builder.RegisterAsyncGenericService(generic_service_);
  queue_ = builder.AddCompletionQueue();
  server_ = builder.BuildAndStart();
  if (server_ == nullptr) {
    return Error(absl::StatusCode::kUnavailable, "cannot listen on ", address_.ToString());
  }
  address_.port = port;
  return absl::OkStatus();
}

void* RpcServer::Then(std::function<void(bool)> next) {
  const std::lock_guard lock(tags_mutex_);
  ++tags_;
  return new Tag(std::move(next));
}

bool RpcServer::Next(void** tag, bool* ok) {
  for (int look = 0; look < 2; ++look) {  // This thread may have had no core during the first.
    const auto status = queue_->AsyncNext(tag, ok, std::chrono::system_clock::now() + kLull);
    if (status != grpc::CompletionQueue::TIMEOUT) return status == grpc::CompletionQueue::GOT_EVENT;
  }
  busy_since_ = kNever;
  const bool got_one = queue_->Next(tag, ok);
  busy_since_ = Now();
  return got_one;
}

void RpcServer::Run() {
  pthread_setname_np(pthread_self(), "ferry-rpc");
  void* tag = nullptr;
  bool ok = false;
  while (Next(&tag, &ok)) {
    {  // Orders it after Then, where a thread sanitizer can see that.
      const std::lock_guard lock(tags_mutex_);
    }
    (*static_cast<Tag*>(tag))(ok);
    Discard(tag);
  }
}

void RpcServer::Discard(void* tag) {
  if (tag == nullptr) return;
  delete static_cast<Tag*>(tag);
  const std::lock_guard lock(tags_mutex_);
  if (--tags_ == 0) no_tags_.notify_all();
}

void RpcServer::Stop() {
  const std::lock_guard lock(lifecycle_mutex_);
  if (AwaitStop(absl::ZeroDuration())) return;
  if (server_ != nullptr) {
    server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
    {
      std::unique_lock tags_lock(tags_mutex_);
      no_tags_.wait(tags_lock, [this] { return tags_ == 0; });
    }
    queue_->Shutdown();
    thread_.join();
    server_.reset();
  }
  stopped_.set_value();
}

CallTimes RpcServer::TimesOf(const grpc::ServerContext& context) const {
  const std::string peer = context.peer();
  const bool authorised = trust_.authenticates() || peer.starts_with("ipv4:127.") ||
                          absl::StrContains(peer, "[::1]") || absl::StrContains(peer, "%5B::1%5D");
  const Instant now = Now();
  const Nanos left = context.deadline() - std::chrono::system_clock::now();
  if (left >= kNever - now) return {now, kNever, authorised};
  // An error that names the cause must arrive before gRPC's own "deadline exceeded".
  return {now, now + left - std::min<Nanos>(left / 5, 250ms), authorised};
}

}  // namespace tensorferry
