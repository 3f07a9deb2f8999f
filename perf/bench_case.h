// One measurement: what to run, and what came of it.
#pragma once

#include <cstdint>
#include <string>

#include <nlohmann/json.hpp>

namespace tensorferry {

inline constexpr char kBenchSource[] = "/job:bench/replica:0/task:0";
inline constexpr char kBenchDestination[] = "/job:bench/replica:0/task:1";

struct BenchCase {
  std::string op;  // "send" or "pingpong".
  uint64_t bytes = 0;
  int window = 1;  // Sends in flight.
  double seconds = 0;
  std::string transport;  // As asked for.
  std::string master;
  double timeout_seconds = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BenchCase, op, bytes, window, seconds, transport, master,
                                   timeout_seconds)

// Each end fills in what it knows.
struct BenchResult {
  std::string error;
  bool verified = false;
  // From the source.
  std::string transport;  // As used.
  std::string fallback_reason;
  double messages_per_s = 0;
  double p50_us = 0;
  double p99_us = 0;
  // How far the process grew beyond its buffers, the worker included.
  double extra_memory_mib = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BenchResult, error, verified, transport, fallback_reason,
                                   messages_per_s, p50_us, p99_us, extra_memory_mib)

}  // namespace tensorferry
