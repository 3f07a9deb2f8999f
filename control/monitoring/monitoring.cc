#include "control/monitoring/monitoring.h"

#include "base/status.h"

namespace tensorferry {

Monitoring::Monitoring(RpcServer& server, const std::string& service,
                       Profiler::WithTimeline with_timeline)
    : server_(server),
      profiler_(std::move(with_timeline)),
      standard_(server, {service, v1::ProfilerService::service_full_name()}) {
  server.Add(profiler_service_);
}

void Monitoring::Serve() {
  standard_.Listen();
  server_.Serve(MethodOf(profiler_service_, &v1::ProfilerService::AsyncService::RequestRecord),
                [this](const v1::RecordRequest& request, const RpcContext&, const auto& reply) {
                  reply(profiler_.Record(request));
                });
}

absl::StatusOr<int> Monitoring::ServeMetrics(const HostPort& address,
                                             std::function<std::string()> metrics,
                                             HttpServer::Pages more) {
  more["/metrics"] = [metrics = std::move(metrics)] {
    return HttpServer::Page{metrics(), "text/plain; version=0.0.4; charset=utf-8"};
  };
  more["/healthz"] = [this] {
    return standard_.serving() ? HttpServer::Page{"serving\n"}
                               : HttpServer::Page{.body = "not serving\n", .status = 503};
  };
  const auto start = [&]() -> absl::StatusOr<int> {
    FERRY_ASSIGN_OR_RETURN(const HostPort numeric, server_.ResolveListenAddress(address));
    const MutexLock lock(mutex_);
    if (stopped_) return absl::CancelledError("the server has stopped");
    FERRY_ASSIGN_OR_RETURN(http_, HttpServer::Start(numeric, std::move(more)));
    return http_->port();
  };
  absl::StatusOr<int> port = start();
  return port.ok() ? port : WithContext("the metrics", port.status());
}

void Monitoring::Stop() {
  const MutexLock lock(mutex_);
  if (std::exchange(stopped_, true)) return;
  set_serving(false);
  profiler_.AwaitLastCall();
  http_.reset();
}

}  // namespace tensorferry
