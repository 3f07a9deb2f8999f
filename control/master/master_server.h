#pragma once

#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/clock.h"
#include "base/net/network.h"
#include "control/master/job_service.h"
#include "control/security/trust.h"
#include "control/sessions/placed_graph.h"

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
  // Unset: the master has no data service.
  std::function<std::unique_ptr<JobService>(const WorkerRegistry&)> make_jobs = {};
};

// Serves the master's parts over gRPC, and gives them their time.
class MasterServer {
 public:
  explicit MasterServer(const MasterSettings& settings);
  ~MasterServer();

  // Repeatable, but not after Stop.
  absl::Status Start();
  // After Start. Returns the bound port.
  absl::StatusOr<int> ServeMetrics(const HostPort& address);
  // Repeatable.
  void Stop();
  bool AwaitStop(absl::Duration timeout) const;
  // OK unless the watchdog stopped it.
  absl::Status failure() const;
  const HostPort& address() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
