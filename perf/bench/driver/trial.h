#pragma once

#include <stop_token>
#include <vector>

#include "perf/bench/driver/agent_group.h"
#include "perf/bench/driver/schedule.h"
#include "perf/bench/report/report.h"

namespace tensorferry::bench {

// Returns a row for each flow. The flows of lost agents get an error, and the others run without
// them. If one of those fails, all their rows get the error that caused the failure.
std::vector<Row> RunTrial(const Plan& plan, const Trial& trial, AgentGroup& group,
                          const std::stop_token& cancel);

}  // namespace tensorferry::bench
