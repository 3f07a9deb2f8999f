// A measurement's share of line rate, and what the evidence suggests if that is low.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "tests/fabric/line_rate/host_facts.h"

namespace tensorferry::fabric {

inline constexpr double kGoal = 0.95;

// One row of `bench`. Rates are in Gbit/s.
struct Measurement {
  // With only the cards that it used, and in `errors` how far their counters rose.
  std::array<HostFacts, 2> hosts;
  std::optional<int> gpu = {};  // Unset: host memory.
  std::string op = {};
  uint64_t bytes = 0;
  std::string error = {};
  std::string transport = {};
  std::string gpu_path = {};
  std::string fallback_reason = {};
  double gigabits = 0;
  double spread = 0;

  // To compare it with; 0 where there is none.
  double ib_read_bw = 0;
  double at_largest_size = 0;
  double in_host_memory = 0;
};

struct Cause {
  std::string label;
  std::string detail;  // The evidence, and what to do.
};

// The slower end's ports, each capped by its PCIe link, and all by the GPU's. 0 without a port.
double LineRate(const Measurement& measurement);
// No emulated card does, since its rate is made up.
bool ReachesGoal(const Measurement& measurement);
// The likeliest first. Empty if, and only if, it reaches the goal.
std::vector<Cause> LikelyCauses(const Measurement& measurement);

}  // namespace tensorferry::fabric
