// The fault suite. A driver kills, freezes, cuts off and restarts a master and its workers,
// which check every transfer. All are this one program.
#pragma once

#include <chrono>
#include <string>

#include "tensorferry/tensorferry.h"
#include "tests/support/matchers.h"

namespace tensorferry::soak {

inline constexpr int kWorkers = 3;
inline constexpr int kHeartbeatMisses = 10;

inline Nanos HeartbeatTimeout() { return std::chrono::seconds(IsEmulated() ? 5 : 1); }

inline std::string NameOfWorker(int index) { return absl::StrCat("soak/", index); }

struct Plan {
  std::string network;  // shm, tcp, rdma, or hosts: TCP between network namespaces.
  int faults = 0;
  uint64_t seed = 0;
  bool enforces_targets = false;  // Whether slow detection or growing memory fails the run.
};

// These return the exit status.
int RunDriver(const Plan& plan);
// Executes the commands on standard input, and answers each with a JSON object.
int RunWorker(int index, const std::string& master, Transport transport, uint64_t seed);

}  // namespace tensorferry::soak
