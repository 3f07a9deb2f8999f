#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include <grpcpp/grpcpp.h>

#include "base/mutex.h"
#include "base/net/network.h"
#include "control/rpc/acceptor.h"
#include "control/rpc/reply.h"
#include "control/rpc/rpc_channel.h"
#include "control/security/socket_owners.h"

namespace tensorferry {

// Asks gRPC for the next call of one method. It hides the generated service's type, whose name
// grows with each method and would overflow a sanitizer's reports.
template <typename Request, typename Response>
struct RpcMethod {
  using Writer = grpc::ServerAsyncResponseWriter<Response>;

  std::function<void(grpc::ServerContext*, Request*, Writer*, grpc::CompletionQueue*,
                     grpc::ServerCompletionQueue*, void*)>
      listen;
};

template <typename Service, typename Base, typename Request, typename Response>
RpcMethod<Request, Response> MethodOf(
    Service& service,
    void (Base::*listen)(grpc::ServerContext*, Request*, grpc::ServerAsyncResponseWriter<Response>*,
                         grpc::CompletionQueue*, grpc::ServerCompletionQueue*, void*)) {
  return {[&service, listen](auto... arguments) { (service.*listen)(arguments...); }};
}

// An asynchronous gRPC server, on which a waiting call costs no thread. MasterServer and
// WorkerServer each own one. Handlers run on its "ferry-rpc" thread and must not block.
class RpcServer {
 public:
  RpcServer(grpc::Service& service, HostPort listen, Trust trust)
      : services_{&service}, address_(std::move(listen)), trust_(std::move(trust)) {}
  ~RpcServer() { Stop(); }

  // Call these before Start. The generic service gets the calls that no other knows.
  void Add(grpc::Service& service) { services_.push_back(&service); }
  void Add(grpc::AsyncGenericService& service) { generic_service_ = &service; }
  // Returns the address in numeric form, if the credentials allow listening there.
  absl::StatusOr<HostPort> ResolveListenAddress(const HostPort& address) const;

  // Binds, and calls `serve` to install the handlers. It may be repeated until Stop or a failure.
  absl::Status Start(const std::function<absl::Status()>& serve);
  // Handlers must have answered, and outgoing calls on queue() must have ended. It may be repeated.
  void Stop();
  bool AwaitStop(absl::Duration timeout) const {
    return has_stopped_.wait_until(After(timeout)) == std::future_status::ready;
  }

  // It has the bound port once the server has started.
  const HostPort& address() const { return address_; }
  // Calls that came before this have all been handled.
  Instant caught_up() const { return std::min(Now(), busy_since_.load()); }
  const Trust& trust() const { return trust_; }
  // Authenticates a call. Only the server's thread may call it.
  absl::Status Admit(const grpc::ServerContext& call);
  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }
  // Makes the tag for one operation on queue(). `next` runs when the operation completes.
  void* Then(std::function<void(bool ok)> next);
  // Frees a tag that will never complete.
  void Discard(void* tag);

  // Calls handler(request, rpc, reply) for each call of the method, and `on_dropped` for each that
  // its caller cancelled or whose connection broke.
  template <typename Request, typename Response, typename Handler>
  void Serve(
      const RpcMethod<Request, Response>& method, const Handler& handler,
      const std::type_identity_t<std::function<void(const Request&)>>& on_dropped = nullptr) {
    struct Call {
      grpc::ServerContext context;
      Request request;
      grpc::ServerAsyncResponseWriter<Response> writer{&context};
      std::stop_source dropped;
    };
    auto call = std::make_shared<Call>();
    const Reply<Response> reply = [this, call](const absl::StatusOr<Response>& response) {
      void* tag = Then([call](bool) {});
      response.ok() ? call->writer.Finish(*response, grpc::Status::OK, tag)
                    : call->writer.FinishWithError(ToGrpc(response.status()), tag);
    };
    void* end = Then([call, on_dropped](bool) {
      if (!call->context.IsCancelled()) return;
      call->dropped.request_stop();
      if (on_dropped) on_dropped(call->request);
    });
    call->context.AsyncNotifyWhenDone(end);
    method.listen(&call->context, &call->request, &call->writer, queue(), queue(),
                  Then([this, method, handler, on_dropped, call, reply, end](bool ok) {
                    if (!ok) return Discard(end);  // gRPC ends only the calls that began.
                    Serve(method, handler, on_dropped);
                    if (absl::Status status = Admit(call->context); !status.ok()) {
                      return reply(status);
                    }
                    RpcContext rpc = ContextOf(call->context);
                    rpc.dropped = call->dropped.get_token();
                    handler(call->request, rpc, reply);
                  }));
  }

 private:
  RpcContext ContextOf(const grpc::ServerContext& context) const;
  absl::Status Bind() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lifecycle_mutex_);
  absl::Status Build() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lifecycle_mutex_);
  void Run();
  bool Next(void** tag, bool* ok);

  std::vector<grpc::Service*> services_;
  grpc::AsyncGenericService* generic_service_ = nullptr;
  HostPort address_;
  const Trust trust_;

  Mutex lifecycle_mutex_;
  std::unique_ptr<Acceptor> acceptor_;
  std::optional<SocketOwners> owners_;  // If callers' users are checked.
  HostPort bound_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> grpc_acceptor_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_ ABSL_GUARDED_BY(lifecycle_mutex_);
  std::jthread thread_;
  std::atomic<Instant> busy_since_ = kNever;
  std::promise<void> stopped_;
  const std::shared_future<void> has_stopped_ = stopped_.get_future();

  // Stop waits for all tags, because a tag's handler might start an operation on the closed queue.
  Mutex tags_mutex_;
  CondVar no_tags_;
  int tags_ ABSL_GUARDED_BY(tags_mutex_) = 0;
};

}  // namespace tensorferry
