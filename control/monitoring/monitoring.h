#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "control/monitoring/http_server.h"
#include "control/monitoring/profiler.h"
#include "control/monitoring/standard_services.h"
#include "control/rpc/rpc_server.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {

// The services that masters and workers share: health, reflection, the profiler and metrics.
// MasterServer and WorkerServer each own one. Any thread may call it.
class Monitoring {
 public:
  // Make it before the server starts. `service` is the full name of the server's main service.
  Monitoring(RpcServer& server, const std::string& service, Profiler::WithTimeline with_timeline);

  // Call it from the function that is given to RpcServer::Start.
  void Serve();
  // Serves /metrics, /healthz and `more`. Returns the bound port.
  absl::StatusOr<int> ServeMetrics(const HostPort& address, std::function<std::string()> metrics,
                                   HttpServer::Pages more = {});
  void set_serving(bool serving) { standard_.set_serving(serving); }
  // Call it before the server stops, and without the timeline's lock. It may be repeated.
  void Stop();

 private:
  RpcServer& server_;
  v1::ProfilerService::AsyncService profiler_service_;
  Profiler profiler_;
  StandardServices standard_;

  Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::unique_ptr<HttpServer> http_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
