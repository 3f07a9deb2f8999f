// `tensorferry bench`: the driver has a group of agents run a plan, trial by trial.
#pragma once

#include <functional>
#include <stop_token>

#include "perf/bench/driver/agent_group.h"
#include "perf/bench/report/report.h"

namespace tensorferry::bench {

// Called on RunBench's thread with each trial's rows, and their total if there are several flows.
using OnTrial = std::function<void(const std::vector<Row>&, const std::optional<Total>&)>;

// A trial that fails gives rows with an error, and the sweep goes on. If it is cancelled, the
// report has what was finished.
Report RunBench(const Plan& plan, AgentGroup& group, const std::stop_token& cancel,
                const OnTrial& on_trial);

// An error if a measurement failed, a link is below the plan's bound, or there is a regression.
absl::Status CheckReport(const Report& report);

}  // namespace tensorferry::bench
