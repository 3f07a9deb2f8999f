// The scale benchmark.
#pragma once

#include <string>

#include "perf/common/helpers.h"

namespace tensorferry::scale {

// These print their figures, and return whether the targets are met.
bool MeasureMaster();
bool MeasureAllToAll(int workers, const std::string& transport);

void ServeMaster();
void ServeHeartbeats(const std::string& master, int first, int count);
void ServeAllToAll(const std::string& master, int task, int workers, const std::string& transport);

}  // namespace tensorferry::scale
