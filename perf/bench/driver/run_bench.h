// `tensorferry bench`: a conductor has the agents of a fleet run a plan, trial by trial.
#pragma once

#include <functional>
#include <stop_token>

#include "perf/bench/row.h"

namespace tensorferry::bench {

// Tells of each trial's rows as they come, with their sum if they ran side by side.
using OnTrial = std::function<void(const std::vector<Row>&, const std::optional<Total>&)>;

// A trial that fails gives rows with an error, and the sweep goes on. If it is cancelled, the
// report has what was finished.
Report RunBench(const Plan& plan, Fleet& fleet, const std::stop_token& cancel,
                const OnTrial& on_trial);

// An error if a measurement failed, a link is below the plan's bound, or there is a regression.
absl::Status Verdict(const Report& report);

}  // namespace tensorferry::bench
