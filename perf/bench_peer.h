#pragma once

#include <stop_token>

#include "perf/bench_case.h"

namespace tensorferry {

// Runs one end of a case in this process, through the public API alone.
BenchResult RunBenchPeer(const BenchCase& bench, bool is_source, const std::stop_token& cancel);

}  // namespace tensorferry
