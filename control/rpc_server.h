#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include <grpcpp/grpcpp.h>

#include "base/network.h"
#include "control/reply.h"
#include "control/rpc.h"

namespace tensorferry {

// An asynchronous gRPC server with one thread, so that a waiting call costs no thread of its own.
// Handlers run on that thread and must not block.
class RpcServer {
 public:
  RpcServer(grpc::Service& service, HostPort listen, bool insecure)
      : service_(service), address_(std::move(listen)), insecure_(insecure) {}
  ~RpcServer() { Stop(); }

  // Binds and calls `serve`, which names the handlers. Repeatable, but not after Stop.
  absl::Status Start(const std::function<void()>& serve);
  // Repeatable. Handlers must have answered, and outgoing calls on queue() must have been ended.
  void Stop();
  bool AwaitStop(absl::Duration timeout) const {
    return stopped_.WaitForNotificationWithTimeout(timeout);
  }

  // With the bound port, once started.
  const HostPort& address() const { return address_; }
  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }
  // A tag for one operation on queue().
  void* Then(std::function<void(bool ok)> next);

  // Calls handler(request, times, reply) for each call of the method that `listen` requests.
  template <typename Service, typename Base, typename Request, typename Response, typename Handler>
  void Serve(Service& service,
             void (Base::*listen)(grpc::ServerContext*, Request*,
                                  grpc::ServerAsyncResponseWriter<Response>*,
                                  grpc::CompletionQueue*, grpc::ServerCompletionQueue*, void*),
             Handler handler) {
    struct Call {
      grpc::ServerContext context;
      Request request;
      grpc::ServerAsyncResponseWriter<Response> writer{&context};
    };
    auto call = std::make_shared<Call>();
    const Reply<Response> reply = [this, call](const absl::StatusOr<Response>& response) {
      void* tag = Then([call](bool) {});
      response.ok() ? call->writer.Finish(*response, grpc::Status::OK, tag)
                    : call->writer.FinishWithError(ToGrpc(response.status()), tag);
    };
    (service.*listen)(&call->context, &call->request, &call->writer, queue(), queue(),
                      Then([this, &service, listen, handler, call, reply](bool ok) {
                        if (!ok) return;
                        Serve(service, listen, handler);
                        handler(call->request, TimesOf(call->context), reply);
                      }));
  }

 private:
  static CallTimes TimesOf(const grpc::ServerContext& context);
  absl::Status Bind();
  void Run();

  grpc::Service& service_;
  HostPort address_;
  const bool insecure_;

  std::mutex lifecycle_mutex_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread thread_;
  absl::Notification stopped_;

  // Nothing may be started on a queue that is shut down, and only a tag's handler could.
  std::mutex tags_mutex_;
  std::condition_variable no_tags_;
  int tags_ = 0;
};

}  // namespace tensorferry
