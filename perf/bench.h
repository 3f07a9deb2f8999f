// `tensorferry bench`: a sweep over an embedded master and two worker processes.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "perf/bench_case.h"
#include "tensorferry/path.h"

namespace tensorferry {

// The program's hidden subcommand for RunBenchPeer. Its arguments are "source" or "destination"
// and a BenchCase; it prints a BenchResult.
inline constexpr char kBenchPeerCommand[] = "bench-peer";

struct BenchPlan {
  std::vector<std::string> ops;
  std::vector<uint64_t> sizes;
  std::optional<int> window;  // Unset: enough to keep the link busy.
  double seconds = 0;
  Transport transport = Transport::kAuto;
  absl::Duration timeout;
  RdmaOptions rdma = {};
  std::optional<int> gpu = {};  // Unset: host memory.
  bool allow_staging = true;
};

struct BenchRow {
  double gib_per_s() const {
    return result.messages_per_s * static_cast<double>(bench.bytes) / 0x1p30;
  }

  BenchCase bench;
  BenchResult result;
};

// Each case gets new processes, so one that fails is a row with an error and the sweep goes on.
absl::Status RunBench(const BenchPlan& plan, const std::stop_token& cancel,
                      const std::function<void(const BenchRow&)>& on_row);

}  // namespace tensorferry
