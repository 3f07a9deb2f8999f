#pragma once

#include <stop_token>
#include <vector>

#include "perf/bench/row.h"
#include "perf/bench/schedule.h"

namespace tensorferry::bench {

// A row for each flow. Those of agents that are lost have an error, and the others run without
// them. If anything fails on the way, all have its cause.
std::vector<Row> RunTrial(const Plan& plan, const Trial& trial, Fleet& fleet,
                          const std::stop_token& cancel);

}  // namespace tensorferry::bench
