// The scale benchmark, which scripts/scale runs.
#pragma once

#include "perf/common/harness.h"

namespace tensorferry::scale {

// These also describe their figures and targets on standard error, as they go.
ResultRow MeasureMaster();
ResultRow MeasureAllToAll(int workers, const std::string& transport);

// The main functions of their child processes.
void ServeHeartbeats(const std::string& master, int first, int count);
void ServeAllToAll(const std::string& master, int task, int workers, const std::string& transport);

}  // namespace tensorferry::scale
