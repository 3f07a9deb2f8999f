// The pages that a master serves to Prometheus.
#pragma once

#include <string>

#include "base/metrics_page.h"
#include "control/job_service.h"
#include "control/roster.h"
#include "control/session_table.h"

namespace tensorferry {

// `jobs` may be null.
MetricsPage MasterMetrics(const Roster& roster, const SessionTable& sessions, JobService* jobs);

// Where the workers serve theirs, as JSON for Prometheus's HTTP service discovery.
std::string ListMetricsTargets(const Roster& roster);

}  // namespace tensorferry
