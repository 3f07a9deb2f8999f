// A worker's answer to Client::Describe, and its page of Prometheus metrics.
#pragma once

#include <string>

#include "dataplane/link/link_manager.h"
#include "proto/control.pb.h"
#include "runtime/session/session_manager.h"
#include "telemetry/metrics_page.h"

namespace tensorferry {

v1::DescribeWorkerResponse DescribeWorker(const std::string& name, const SessionManager& sessions,
                                          const LinkManager& links) REQUIRES_ENGINE;

MetricsPage WorkerMetrics(const std::string& name, const SessionManager& sessions,
                          const LinkManager& links, const Meters& meters,
                          uint64_t missed_heartbeats) REQUIRES_ENGINE;

}  // namespace tensorferry
