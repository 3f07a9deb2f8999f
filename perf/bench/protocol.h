// The requests that a benchmark's driver sends to its agents, and their replies. Both travel as
// JSON between releases, so the members' names must stay, and a missing field has its default.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include <nlohmann/json.hpp>

#include "perf/bench/plan.h"

namespace tensorferry::bench {

struct Nic {
  std::string name;
  std::string address = {};  // Empty for an RDMA port.

  bool is_rdma() const { return address.empty(); }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Nic, name, address)

// The reply to an empty request.
struct HostInfo {
  std::string host;
  std::string machine;  // Equal for processes that share a kernel.
  std::string network;  // The network namespace on that machine.
  double free_mib = 0;
  std::vector<Nic> nics;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(HostInfo, host, machine, network, free_mib, nics)

inline bool SameHost(const HostInfo& a, const HostInfo& b) {
  return a.machine == b.machine && a.network == b.network;
}

// What the driver knows of one measured process.
struct Agent {
  std::string name;
  HostInfo host_info = {};
  absl::Status lost = {};  // An error once it has stopped answering.
};

// Transfers of one kind between two agents, which are known by their indices.
struct Flow {
  // The end that starts the transfers and times them.
  int caller() const { return work == Workload::kRead ? destination : source; }
  int responder() const { return work == Workload::kRead ? source : destination; }

  int source = 0;  // Where the bytes come from.
  int destination = 0;
  Workload work = Workload::kSend;
  uint64_t bytes = 0;
  int window = 1;
  uint64_t block_size = 0;  // For kKv.
  bool is_background = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Flow, source, destination, work, bytes, window,
                                                block_size, is_background)

inline std::set<int> AgentsOf(const std::vector<Flow>& flows) {
  std::set<int> agents;
  for (const Flow& flow : flows) agents.insert({flow.source, flow.destination});
  return agents;
}

// One agent's part in a trial. It starts a worker for the purpose, called TRIAL/AGENT.
struct Assignment {
  std::string trial;
  int agent = 0;
  int agents = 0;
  std::vector<Flow> flows;  // Those with this agent at one end.
  double seconds = 0;
  int repeats = 1;
  double timeout_seconds = 0;

  // Where these are empty or negative, the agent's own settings hold.
  std::string transport;
  std::string interface;
  int encrypt = -1;
  std::vector<std::string> rdma_devices;
  int rdma_rails = -1;
  int rdma_gid_index = -1;
  int rdma_service_level = -1;
  int rdma_traffic_class = -1;
  bool rdma_bind_progress = false;

  int gpu = -1;                // Host memory if negative.
  bool gpu_is_a_turn = false;  // Whether `gpu` is an index modulo the agent's GPUs.
  bool allow_staging = true;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Assignment, trial, agent, agents, flows, seconds,
                                                repeats, timeout_seconds, transport, interface,
                                                encrypt, rdma_devices, rdma_rails, rdma_gid_index,
                                                rdma_service_level, rdma_traffic_class,
                                                rdma_bind_progress, gpu, gpu_is_a_turn,
                                                allow_staging)

// What one end of a flow measured.
struct EndpointResult {
  std::string transport;
  std::string interface;
  bool encrypted = false;
  std::string fallback_reason;
  std::string gpu_path;
  // Only from the caller.
  std::vector<double> messages_per_s;  // Of each repeat.
  std::vector<double> seconds;         // Likewise.
  double messages = 0;
  double p50_us = 0;
  double p99_us = 0;
  double p999_us = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(EndpointResult, transport, interface, encrypted,
                                                fallback_reason, gpu_path, messages_per_s, seconds,
                                                messages, p50_us, p99_us, p999_us)

// The reply to an Assignment.
struct AgentResult {
  absl::StatusCode code = absl::StatusCode::kOk;
  std::string error;
  bool joined = false;               // Whether it joined the trial's session.
  std::vector<EndpointResult> ends;  // In the order of its flows.
  double cpu_seconds = 0;            // During the timed passes.
  double extra_mib = 0;              // Peak memory beyond the buffers, the worker included.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(AgentResult, code, error, joined, ends, cpu_seconds,
                                                extra_mib)

// Replaces invalid UTF-8, which an error message may quote.
inline std::string ToText(const nlohmann::json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

inline std::string TrialWorkerName(const std::string& trial, int agent) {
  return "/job:" + trial + "/replica:0/task:" + std::to_string(agent);
}

}  // namespace tensorferry::bench
