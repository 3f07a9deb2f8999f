// What a worker tells of itself. Both need the engine's lock.
#pragma once

#include <string>

#include "dataplane/link/link_manager.h"
#include "proto/control.pb.h"
#include "runtime/session/session_manager.h"
#include "telemetry/metrics_page.h"

namespace tensorferry {

v1::DescribeWorkerResponse DescribeWorker(const std::string& name, const SessionManager& sessions,
                                          const LinkManager& links);

MetricsPage WorkerMetrics(const std::string& name, const SessionManager& sessions,
                          const LinkManager& links, const Meters& meters,
                          uint64_t missed_heartbeats);

}  // namespace tensorferry
