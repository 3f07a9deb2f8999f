// What `tensorferry bench` is asked to measure.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/path.h"

namespace tensorferry::bench {

enum class Workload : uint8_t { kSend, kPingPong, kRead, kWrite, kKv, kWeights };
inline constexpr auto kWorkloadNames =
    std::to_array<const char*>({"send", "pingpong", "read", "write", "kv", "weights"});
inline const char* NameOf(Workload work) { return kWorkloadNames.at(static_cast<size_t>(work)); }

enum class Pattern : uint8_t { kPair, kAllPairs, kFanOut, kFanIn, kAllToAll };
inline constexpr auto kPatternNames =
    std::to_array<const char*>({"pair", "all-pairs", "fan-out", "fan-in", "all-to-all"});
inline const char* NameOf(Pattern pattern) {
  return kPatternNames.at(static_cast<size_t>(pattern));
}

struct Placement {
  bool on_gpu = false;
  std::optional<int> gpu = {};  // Unset: the workers of a machine take its GPUs in turn.
};

struct Plan {
  Pattern pattern = Pattern::kPair;
  bool both_ways = false;
  std::vector<Workload> workloads = {};  // Empty: a default for the pattern.
  std::vector<uint64_t> sizes = {};      // Empty: a default for pattern and workload.
  std::optional<int> window = {};        // Unset: enough to keep the link busy.
  uint64_t block_size = 4096;
  uint64_t background = 0;             // The size of competing sends on each link, or 0.
  std::vector<std::string> nics = {};  // Names, or "all". Empty: each worker's own choice.
  double seconds = 1;
  int repeats = 5;
  std::optional<double> fail_below = {};

  Transport transport = Transport::kAuto;
  std::string data_interface = {};
  std::optional<bool> encrypt = {};
  RdmaOptions rdma = {};
  Placement placement = {};
  bool allow_staging = true;
  double timeout_seconds = 0;
};

}  // namespace tensorferry::bench
