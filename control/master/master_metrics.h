// The pages that a master serves to Prometheus.
#pragma once

#include <string>

#include "control/master/job_service.h"
#include "control/master/worker_registry.h"
#include "control/sessions/session_table.h"
#include "telemetry/metrics_page.h"

namespace tensorferry {

// `jobs` may be null.
MetricsPage MasterMetrics(const WorkerRegistry& registry, const SessionTable& sessions,
                          JobService* jobs);

// Where the workers serve theirs, as JSON for Prometheus's HTTP service discovery.
std::string ListMetricsTargets(const WorkerRegistry& registry);

}  // namespace tensorferry
