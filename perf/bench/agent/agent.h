// The part of a benchmark that runs in each measured process.
#pragma once

#include <string>

#include "perf/bench/protocol.h"
#include "tensorferry/worker.h"

namespace tensorferry::bench {

inline constexpr char kAgentOp[] = "tensorferry_bench";

// An op that answers a request with a Survey or an Outcome. Each trial gets a worker of its own
// beside the one with these options, so that it can choose transport, NIC and GPU, and leaves
// nothing behind.
Op AgentOp(WorkerOptions options);

// For a second worker beside the one with these options.
WorkerOptions OnOtherPorts(WorkerOptions options);

// Of this process, as a worker of that master.
Survey TakeSurvey(const std::string& master);

}  // namespace tensorferry::bench
