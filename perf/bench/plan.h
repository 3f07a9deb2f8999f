// What `tensorferry bench` is asked to measure.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/path.h"

namespace tensorferry::bench {

enum class Work : uint8_t { kSend, kPingPong, kRead, kWrite, kKv, kWeights };
inline constexpr auto kWorkNames =
    std::to_array<const char*>({"send", "pingpong", "read", "write", "kv", "weights"});
inline const char* NameOf(Work work) { return kWorkNames.at(static_cast<size_t>(work)); }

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
  std::vector<Work> works = {};      // Unset: by the pattern.
  std::vector<uint64_t> sizes = {};  // Unset: by the pattern and the work.
  std::optional<int> window = {};    // Unset: enough to keep the link busy.
  uint64_t block_size = 4096;
  uint64_t background = 0;             // The size of sends that share each link, if any do.
  std::vector<std::string> nics = {};  // Their names, or "all". Unset: each worker's own choice.
  double seconds = 1;
  int repeats = 5;
  std::optional<double> fail_below = {};

  Transport transport = Transport::kAuto;
  std::string data_interface = {};
  RdmaOptions rdma = {};
  Placement placement = {};
  bool allow_staging = true;
  double timeout_seconds = 0;
};

}  // namespace tensorferry::bench
