// The part of a benchmark that runs in each measured process.
#pragma once

#include <string>

#include "perf/bench/protocol.h"
#include "tensorferry/worker.h"

namespace tensorferry::bench {

inline constexpr char kAgentOp[] = "tensorferry_bench";

// The agent is a graph op, so the driver reaches children, ranks and running workers in one way.
// It runs each trial on a new worker, derived from `options`, so that a trial can choose transport,
// NIC and GPU, and leaves nothing behind. protocol.h has its requests and replies.
Op AgentOp(WorkerOptions options);

// Options for a second worker in the same process, whose ports must not clash.
WorkerOptions WithFreePorts(WorkerOptions options);

// Describes this host. It lists loopback interfaces only if `master` is reached through one.
HostInfo GetHostInfo(const std::string& master);

}  // namespace tensorferry::bench
