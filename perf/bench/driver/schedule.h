// Turns a plan into trials.
#pragma once

#include <map>
#include <vector>

#include "absl/status/status.h"

#include "perf/bench/protocol.h"

namespace tensorferry::bench {

// Flows that run at once.
struct Trial {
  std::vector<Flow> flows;
  std::map<int, Nic> nics = {};  // By agent. Empty: their own choice.
  absl::Status error = {};       // Why it cannot run.
};

// A flow for each workload and size, with source and destination not yet set.
std::vector<Flow> Sweep(const Plan& plan);

// The trials that lay one flow of the sweep out in the plan's pattern.
std::vector<Trial> TrialsOf(const Plan& plan, const Flow& kind, const std::vector<Agent>& agents);

// The trials of a round share no machine, and so may run at once.
std::vector<std::vector<Trial>> IntoRounds(std::vector<Trial> trials,
                                           const std::vector<Agent>& agents);

}  // namespace tensorferry::bench
