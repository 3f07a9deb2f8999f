// Turns a plan into trials.
#pragma once

#include <map>
#include <vector>

#include "absl/status/status.h"

#include "perf/bench/fleet.h"
#include "perf/bench/plan.h"

namespace tensorferry::bench {

// Flows that run at once.
struct Trial {
  std::vector<Flow> flows;
  std::map<int, Nic> nics = {};  // By agent. Unset: their own choice.
  absl::Status impossible = {};
};

// A flow for each work and size, without its ends.
std::vector<Flow> Sweep(const Plan& plan);

// Those of the plan's pattern, for one flow of its sweep.
std::vector<Trial> TrialsOf(const Plan& plan, const Flow& kind, const std::vector<Agent>& agents);

// The trials of a round share no machine, and so may run at once.
std::vector<std::vector<Trial>> IntoRounds(std::vector<Trial> trials,
                                           const std::vector<Agent>& agents);

}  // namespace tensorferry::bench
