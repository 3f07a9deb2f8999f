#include "control/worker_server.h"

#include "control/link_stream.h"
#include "control/rpc_server.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {

struct WorkerServer::Impl {
  Impl(HostPort listen, Trust trust) : server(service, std::move(listen), std::move(trust)) {}

  v1::WorkerService::AsyncService service;
  RpcServer server;
};

WorkerServer::WorkerServer(HostPort listen, Trust trust)
    : impl_(std::make_unique<Impl>(std::move(listen), std::move(trust))) {}

WorkerServer::~WorkerServer() = default;

absl::Status WorkerServer::Start(Handlers handlers) {
  return impl_->server.Start([&] {
    LinkStream::Listen(impl_->server, impl_->service, handlers.accept_link);
    impl_->server.Serve(
        MethodOf(impl_->service, &v1::WorkerService::AsyncService::RequestDescribeWorker),
        [describe = handlers.describe](const auto&, const CallTimes&, const auto& reply) {
          reply(describe());
        });
  });
}

void WorkerServer::Stop() { impl_->server.Stop(); }

bool WorkerServer::AwaitStop(absl::Duration timeout) const {
  return impl_->server.AwaitStop(timeout);
}

const HostPort& WorkerServer::address() const { return impl_->server.address(); }

std::shared_ptr<WorkerServer::Stream> WorkerServer::DialLink(const std::string& address) {
  return LinkStream::Dial(impl_->server, address);
}

}  // namespace tensorferry
