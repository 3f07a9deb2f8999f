#include "control/rpc/rpc_server.h"

#include <algorithm>

#include "absl/strings/str_replace.h"

#include "base/exhaustion.h"
#include "base/limits.h"
#include "base/status.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;
using Tag = std::function<void(bool)>;

// How long Stop lets answers that are being sent finish.
constexpr Nanos kShutdownGrace = 100ms;
// The server has caught up once its queue stays empty this long. A socket may be unread before.
constexpr Nanos kIdleAfter = 1ms;

// gRPC writes "ipv4:127.0.0.1:80" or "ipv6:%5B::1%5D:80".
HostPort CallerOf(const grpc::ServerContext& call) {
  const std::string uri = absl::StrReplaceAll(call.peer(), {{"%5B", "["}, {"%5D", "]"}});
  HostPort caller = HostPort::Parse(uri.substr(uri.find(':') + 1), 0, "").value_or(HostPort());
  caller.host = PlainHost(caller.host);
  return caller;
}

}  // namespace

absl::Status RpcServer::Start(const std::function<absl::Status()>& serve) {
  const MutexLock lock(lifecycle_mutex_);
  if (AwaitStop(absl::ZeroDuration())) {
    return absl::FailedPreconditionError("a server that has stopped cannot start again");
  }
  if (server_ != nullptr) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(Bind());
  FERRY_RETURN_IF_ERROR(Build());
  FERRY_RETURN_IF_ERROR(serve());
  return acceptor_->Start([this](int listener, int connection) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
    parameters.listener_fd = listener;
    parameters.fd = connection;
    grpc_acceptor_->HandleNewConnection(&parameters);
  });
}

absl::StatusOr<HostPort> RpcServer::ResolveListenAddress(const HostPort& address) const {
  FERRY_ASSIGN_OR_RETURN(HostPort numeric, Resolve(address));
  FERRY_RETURN_IF_ERROR(
      trust_.CheckMayListenOn(numeric.host, "listening on " + address.ToString()));
  return numeric;
}

absl::Status RpcServer::Bind() {
  FERRY_ASSIGN_OR_RETURN(bound_, ResolveListenAddress(address_));
  FERRY_ASSIGN_OR_RETURN(acceptor_, Acceptor::Listen(bound_));
  address_.port = bound_.port = acceptor_->port();
  if (!trust_.checks_calling_user()) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(owners_, SocketOwners::Open());
  // A kernel without tcp_diag finds no socket at all.
  return absl::IsUnavailable(owners_->CheckListener(bound_)) ? OwnersUnknown() : absl::OkStatus();
}

absl::Status RpcServer::Build() {
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kKeepAliveMs / 2);
  builder.SetMaxReceiveMessageSize(kMaxRequestSize);
  grpc_acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, trust_.ForServer());
  for (grpc::Service* service : services_) builder.RegisterService(service);
  if (generic_service_ != nullptr) builder.RegisterAsyncGenericService(generic_service_);
  queue_ = builder.AddCompletionQueue();
  server_ = builder.BuildAndStart();
  if (server_ == nullptr) {
    return Error(absl::StatusCode::kUnavailable, "cannot listen on ", address_.ToString());
  }
  absl::Status status = StartThread(thread_, "ferry-rpc", [this](auto&) { Run(); });
  if (!status.ok()) server_.reset();
  return status;
}

absl::Status RpcServer::Admit(const grpc::ServerContext& call) {
  FERRY_RETURN_IF_ERROR(trust_.CheckToken(call));
  const HostPort caller = CallerOf(call);
  if (owners_) FERRY_RETURN_IF_ERROR(owners_->CheckCaller(caller, bound_));
  acceptor_->NoteAdmitted(caller);
  return absl::OkStatus();
}

void* RpcServer::Then(std::function<void(bool)> next) {
  const MutexLock lock(tags_mutex_);
  ++tags_;
  return new Tag(std::move(next));
}

bool RpcServer::Next(void** tag, bool* ok) {
  for (int look = 0; look < 2; ++look) {  // This thread may have had no core during the first.
    const auto status = queue_->AsyncNext(tag, ok, std::chrono::system_clock::now() + kIdleAfter);
    if (status != grpc::CompletionQueue::TIMEOUT) return status == grpc::CompletionQueue::GOT_EVENT;
  }
  busy_since_ = kNever;
  const bool got_one = queue_->Next(tag, ok);
  busy_since_ = Now();
  return got_one;
}

void RpcServer::Run() {
  void* tag = nullptr;
  bool ok = false;
  while (Next(&tag, &ok)) {
    {  // Shows the thread sanitizer that this comes after Then.
      const MutexLock lock(tags_mutex_);
    }
    (*static_cast<Tag*>(tag))(ok);
    Discard(tag);
  }
}

void RpcServer::Discard(void* tag) {
  if (tag == nullptr) return;
  delete static_cast<Tag*>(tag);
  const MutexLock lock(tags_mutex_);
  if (--tags_ == 0) no_tags_.NotifyAll();
}

void RpcServer::Stop() {
  const MutexLock lock(lifecycle_mutex_);
  if (AwaitStop(absl::ZeroDuration())) return;
  if (server_ != nullptr) {
    acceptor_->Stop();
    server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
    {
      const MutexLock tags_lock(tags_mutex_);
      no_tags_.Wait(tags_mutex_,
                    [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(tags_mutex_) { return tags_ == 0; });
    }
    queue_->Shutdown();
    thread_.join();
    server_.reset();
  }
  acceptor_.reset();
  owners_.reset();
  stopped_.set_value();
}

RpcContext RpcServer::ContextOf(const grpc::ServerContext& context) const {
  const bool authorised = !trust_.admits_anyone() || IsLoopback(CallerOf(context).host);
  const Instant now = Now();
  const Nanos left = context.deadline() - std::chrono::system_clock::now();
  if (left >= kNever - now) return {now, kNever, authorised};
  // An error that names the cause must arrive before gRPC's own "deadline exceeded".
  return {now, now + left - std::min<Nanos>(left / 5, 250ms), authorised};
}

}  // namespace tensorferry
