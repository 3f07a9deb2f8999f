#pragma once

#include "control/directory/directory.h"
#include "control/master/job_service.h"
#include "control/master/port_probes.h"
#include "control/master/request_log.h"
#include "control/master/shutdown_coordinator.h"
#include "control/security/trust.h"
#include "control/sessions/barriers.h"
#include "control/sessions/session_admin.h"
#include "telemetry/metrics_page.h"
#include "telemetry/timeline.h"

namespace tensorferry {

struct MasterSettings {
  HostPort listen;
  Trust trust;
  Nanos heartbeat_interval;
  int heartbeat_misses = 0;
  Nanos session_lease;
  size_t max_sessions = SIZE_MAX;
  std::string state_dir = {};
  Nanos watchdog = Nanos::max();
  GraphRules graph_rules = {};
  // If unset, the master runs no jobs.
  std::function<std::unique_ptr<JobService>(const WorkerRegistry&)> make_jobs = {};
};

// All of a master's state, without gRPC or threads. It owns the master's parts and routes each call
// to one of them. MasterServer owns it, and calls it under one mutex, "the master's mutex", from
// the RPC, clock and metrics threads.
//
// The parts take the time as an argument, so that tests can move it. Each has a Tick that expires
// the calls waiting in it, and a Shutdown that answers them all.
class MasterCore {
 public:
  explicit MasterCore(const MasterSettings& settings);

  // Loads the state folder. Only the first call does anything.
  absl::Status Restore();
#define FERRY_DECLARE(method) \
  void Handle(const v1::method##Request&, const RpcContext&, const Reply<v1::method##Response>&);
  FERRY_MASTER_METHODS(FERRY_DECLARE)
#undef FERRY_DECLARE
  // Returns false once the master is to stop. WorkerRegistry::Tick explains `caught_up`.
  bool Tick(Instant now, Instant caught_up);
  void Shutdown();

  bool stopping() const { return stopping_; }
  absl::Status failure() const { return reason_to_stop_.value_or(absl::OkStatus()); }
  WorkerRegistry& registry() { return registry_; }
  Timeline& timeline() { return timeline_; }
  JobService* jobs() { return jobs_.get(); }  // Null if the master has none.

  // These are in master_metrics.cc. The targets are the workers' metrics addresses, as JSON for
  // Prometheus's HTTP service discovery.
  MetricsPage Metrics() const;
  std::string MetricsTargets() const;

 private:
  // What every call goes through before Route: tracing, the request log and the wait after a
  // restart.
  template <typename Request, typename Response>
  void Intercept(const Request& request, RpcContext rpc, const Reply<Response>& send);
  template <typename Request, typename Response>
  void Route(const Request& request, const RpcContext& rpc, const Reply<Response>& reply);
  template <typename Request, typename Response>
  Reply<Response> Traced(const Request& request, Instant begin, const Reply<Response>& reply);
  void RunDeferredCalls(Instant now);

  const MasterSettings settings_;
  bool restored_ = false;
  bool stopping_ = false;
  std::optional<absl::Status> reason_to_stop_;
  Instant last_call_;
  Instant last_tick_;
  Instant workers_back_at_;  // After a restart, when every live worker has had time to reconnect.
  std::vector<std::function<void(Instant)>> deferred_calls_;  // They wait for that.
  Timeline timeline_;
  RequestLog requests_;
  WorkerRegistry registry_;
  PortProbes probes_{registry_};
  SessionTable table_{registry_};
  GraphPlanner graphs_;
  SessionAdmin admin_;
  Barriers barriers_{table_};
  Directory directory_{table_};
  ShutdownCoordinator shutdown_{registry_};
  const std::unique_ptr<JobService> jobs_;
};

}  // namespace tensorferry
