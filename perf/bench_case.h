// One measurement: what to run, and what came of it.
#pragma once

#include <cstdint>
#include <string>

#include <nlohmann/json.hpp>

#include "tensorferry/path.h"

namespace tensorferry {

inline constexpr char kBenchSource[] = "/job:bench/replica:0/task:0";
inline constexpr char kBenchDestination[] = "/job:bench/replica:0/task:1";

inline void to_json(nlohmann::json& json, const RdmaOptions& rdma) {
  json = {rdma.devices, rdma.rails, rdma.gid_index.value_or(-1), rdma.service_level.value_or(-1),
          rdma.traffic_class.value_or(-1)};
}

inline void from_json(const nlohmann::json& json, RdmaOptions& rdma) {
  const auto number = [&](size_t i) {
    return json.at(i) < 0 ? std::nullopt : std::optional(json.at(i).get<int>());
  };
  rdma = {json.at(0).get<std::vector<std::string>>(), json.at(1).get<int>(), number(2), number(3),
          number(4)};
}

// The source is the end that calls and measures, although the bytes of a read flow towards it.
struct BenchCase {
  std::string op;  // "send", "pingpong", "read" or "write".
  uint64_t bytes = 0;
  int window = 1;  // Transfers in flight.
  double seconds = 0;
  std::string transport;  // As asked for.
  std::string master;
  double timeout_seconds = 0;
  RdmaOptions rdma;
  int gpu = -1;  // Host memory if negative.
  bool allow_staging = true;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BenchCase, op, bytes, window, seconds, transport, master,
                                   timeout_seconds, rdma, gpu, allow_staging)

// Each end fills in what it knows.
struct BenchResult {
  std::string error;
  bool verified = false;
  // From the source.
  std::string transport;  // As used.
  std::string fallback_reason;
  std::string gpu_path;
  double messages_per_s = 0;
  double p50_us = 0;
  double p99_us = 0;
  // How far the process grew beyond its buffers, the worker included.
  double extra_memory_mib = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BenchResult, error, verified, transport, fallback_reason,
                                   gpu_path, messages_per_s, p50_us, p99_us, extra_memory_mib)

}  // namespace tensorferry
