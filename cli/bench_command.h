#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "perf/bench/plan.h"

namespace tensorferry {

struct BenchRequest {
  bench::Plan plan;
  bool no_staging = false;
  std::optional<int> processes;
  std::vector<std::string> workers;
  std::string baseline;
  double tolerance = 0.2;
  std::string csv;
  std::string html;
};

// Measures a launcher's ranks if it is one of several, or else the workers of `options.master` if
// that is set, or else processes of its own.
absl::Status RunBenchCommand(BenchRequest request, WorkerOptions options, Console& console);

// The main function of each such child process.
absl::Status RunBenchChild(const std::string& master, int rank, const Console& console);

}  // namespace tensorferry
