#include "control/worker/worker_server.h"

#include "control/monitoring/monitoring.h"
#include "control/worker/link_stream.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {

struct WorkerServer::Impl {
  Impl(HostPort listen, Trust trust, Profiler::WithTimeline with_timeline)
      : server(service, std::move(listen), std::move(trust)),
        monitoring(server, v1::WorkerService::service_full_name(), std::move(with_timeline)) {}

  v1::WorkerService::AsyncService service;
  RpcServer server;
  Monitoring monitoring;
};

WorkerServer::WorkerServer(HostPort listen, Trust trust, Profiler::WithTimeline with_timeline)
    : impl_(std::make_unique<Impl>(std::move(listen), std::move(trust), std::move(with_timeline))) {
}

WorkerServer::~WorkerServer() { Stop(); }

absl::Status WorkerServer::Start(Handlers handlers) {
  return impl_->server.Start([&] {
    impl_->monitoring.Serve();
    LinkStream::Listen(impl_->server, impl_->service, handlers.accept_link);
    impl_->server.Serve(
        MethodOf(impl_->service, &v1::WorkerService::AsyncService::RequestDescribeWorker),
        [describe = handlers.describe](const auto&, const RpcContext&, const auto& reply) {
          reply(describe());
        });
    return absl::OkStatus();
  });
}

absl::StatusOr<int> WorkerServer::ServeMetrics(const HostPort& address,
                                               std::function<std::string()> metrics) {
  return impl_->monitoring.ServeMetrics(address, std::move(metrics));
}

void WorkerServer::set_serving(bool serving) { impl_->monitoring.set_serving(serving); }

void WorkerServer::StopMonitoring() { impl_->monitoring.Stop(); }

void WorkerServer::Stop() {
  StopMonitoring();
  impl_->server.Stop();
}

bool WorkerServer::AwaitStop(absl::Duration timeout) const {
  return impl_->server.AwaitStop(timeout);
}

const HostPort& WorkerServer::address() const { return impl_->server.address(); }

std::shared_ptr<WorkerServer::Stream> WorkerServer::DialLink(const std::string& address) {
  return LinkStream::Dial(impl_->server, address);
}

}  // namespace tensorferry
