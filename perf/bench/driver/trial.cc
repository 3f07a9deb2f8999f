#include "perf/bench/driver/trial.h"

#include <thread>

#include "absl/strings/str_replace.h"

#include "base/mutex.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "perf/bench/agent/flow_endpoint.h"

namespace tensorferry::bench {
namespace {

using namespace std::chrono_literals;
using Assignments = std::map<int, Assignment>;
using AgentResults = std::map<int, AgentResult>;

// How long to wait for the root cause after an error that may be secondary.
constexpr Nanos kWaitForCause = 10s;

// The agent's index among those of its machine.
int LocalRankOf(int agent, const std::vector<Agent>& agents) {
  return static_cast<int>(std::count_if(
      agents.begin(), agents.begin() + agent,
      [&](const Agent& a) { return a.host_info.machine == agents[agent].host_info.machine; }));
}

Assignments Assign(const Plan& plan, const std::vector<Flow>& flows, const std::map<int, Nic>& nics,
                   const std::vector<Agent>& agents) {
  Assignment common;
  common.trial = absl::StrCat("trial-", absl::Hex(RandomId()));
  common.agents = static_cast<int>(AgentsOf(flows).size());
  common.seconds = plan.seconds;
  common.repeats = plan.repeats;
  common.timeout_seconds = plan.timeout_seconds;
  if (plan.transport != Transport::kAuto) common.transport = NameOf(plan.transport);
  common.interface = plan.data_interface;
  if (plan.encrypt) common.encrypt = *plan.encrypt ? 1 : 0;
  common.rdma_devices = plan.rdma.devices;
  if (plan.rdma.rails != RdmaOptions().rails) common.rdma_rails = plan.rdma.rails;
  common.rdma_gid_index = plan.rdma.gid_index.value_or(-1);
  common.rdma_service_level = plan.rdma.service_level.value_or(-1);
  common.rdma_traffic_class = plan.rdma.traffic_class.value_or(-1);
  common.rdma_bind_progress = plan.rdma.bind_progress;
  common.gpu_is_a_turn = !plan.placement.gpu;
  common.allow_staging = plan.allow_staging;

  Assignments assignments;
  for (int agent : AgentsOf(flows)) {
    Assignment& own = assignments[agent] = common;
    own.agent = agent;
    if (plan.placement.on_gpu) own.gpu = plan.placement.gpu.value_or(LocalRankOf(agent, agents));
    const auto nic = nics.find(agent);
    if (nic == nics.end()) continue;
    if (own.transport.empty()) own.transport = nic->second.is_rdma() ? "rdma" : "tcp";
    if (nic->second.is_rdma()) {
      own.rdma_devices = {nic->second.name};
    } else {
      own.interface = nic->second.name;
    }
  }
  for (const Flow& flow : flows) {
    for (int agent : {flow.source, flow.destination}) assignments[agent].flows.push_back(flow);
  }
  return assignments;
}

// Each agent checks its own buffers, but cannot know of its neighbours'.
absl::Status CheckMemory(const Assignments& assignments, const std::vector<Agent>& agents) {
  std::map<std::string, double> needed;
  std::map<std::string, double> free;
  for (const auto& [agent, assignment] : assignments) {
    const HostInfo& host_info = agents[agent].host_info;
    const std::string host = host_info.machine + host_info.network;
    free[host] = std::max(free[host], host_info.free_mib * 0x1p20);
    for (const Flow& flow : assignment.flows)
      needed[host] += static_cast<double>(BufferBytes(flow, flow.caller() == agent));
    if (needed[host] <= free[host]) continue;
    return Error(absl::StatusCode::kResourceExhausted, "the buffers would not fit the memory of ",
                 host_info.host, "; lower the size or --window");
  }
  return absl::OkStatus();
}

// An agent that fails leaves the trial, and its peers then fail with one of these codes.
bool MayBeSecondary(absl::StatusCode code) {
  return code == absl::StatusCode::kUnavailable || code == absl::StatusCode::kAborted ||
         code == absl::StatusCode::kCancelled;
}

// Calls all the agents at once, each on a thread. Returns their results, or else the root cause.
absl::StatusOr<AgentResults> CallAgents(const Plan& plan, const Assignments& assignments,
                                        AgentGroup& group, const std::stop_token& cancel) {
  // A pass that outlasts its seconds still ends within its last transfers' timeouts.
  const absl::Duration timeout =
      absl::Seconds(2 * plan.seconds + (plan.repeats + 4) * plan.timeout_seconds);
  struct {
    Mutex mutex;
    CondVar changed;
    AgentResults results ABSL_GUARDED_BY(mutex);
    absl::Status failure ABSL_GUARDED_BY(mutex);
    bool cause_is_known ABSL_GUARDED_BY(mutex) = false;
    Instant give_up ABSL_GUARDED_BY(mutex) = kNever;
  } state;

  const auto call = [&](const std::stop_token& stop, int agent) {
    const absl::StatusOr<nlohmann::json> reply =
        group.Call(agent, ToText(assignments.at(agent)), timeout, stop);
    const MutexLock lock(state.mutex);
    const AgentResult& result = state.results[agent] =
        reply.value_or(AgentResult()).get<AgentResult>();
    const absl::Status status =
        reply.ok() ? WithContext("on " + group.agents()[agent].name, {result.code, result.error})
                   : reply.status();
    if (!status.ok() && !state.cause_is_known && !stop.stop_requested()) {
      state.cause_is_known = !reply.ok() || !result.joined || !MayBeSecondary(result.code);
      if (state.cause_is_known || state.failure.ok()) state.failure = status;
      state.give_up = std::min(state.give_up, Now() + (state.cause_is_known ? 0s : kWaitForCause));
    }
    state.changed.NotifyAll();
  };
  std::vector<std::jthread> callers;
  for (const auto& [agent, assignment] : assignments) callers.emplace_back(call, agent);
  const std::stop_callback wake(cancel, [&] {
    const MutexLock lock(state.mutex);
    state.changed.NotifyAll();
  });
  MutexLock lock(state.mutex);
  for (size_t seen = state.results.size();
       seen < assignments.size() && Now() < state.give_up && !cancel.stop_requested();
       seen = state.results.size()) {
    state.changed.WaitUntil(state.mutex, state.give_up,
                            [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state.mutex) {
                              return state.results.size() != seen || cancel.stop_requested();
                            });
  }
  lock.Unlock();
  for (std::jthread& caller : callers) caller.request_stop();
  callers.clear();
  if (cancel.stop_requested()) return absl::CancelledError("interrupted");
  lock.Relock();
  if (!state.failure.ok()) return state.failure;
  return state.results;
}

// Users know the agents, not the workers that they start for a trial.
std::string WithAgentNames(const std::string& text, const Assignments& assignments,
                           const std::vector<Agent>& agents) {
  std::vector<std::pair<std::string, std::string>> names;
  for (const auto& [agent, assignment] : assignments)
    names.emplace_back(TrialWorkerName(assignment.trial, agent), agents[agent].name);
  return Printable(absl::StrReplaceAll(text, names));
}

void FillIn(const std::vector<Row*>& rows, const AgentResults& outcomes) {
  std::map<int, size_t> next_end;
  std::map<int, double> gib_moved;
  for (Row* row : rows) {
    const auto next_of = [&](int agent) { return outcomes.at(agent).ends.at(next_end[agent]++); };
    row->result = next_of(row->flow.caller());
    // Both ends report the same path, except for a fallback that only one of them needed.
    const EndpointResult theirs = next_of(row->flow.responder());
    if (theirs.fallback_reason.size() > row->result.fallback_reason.size())
      row->result.fallback_reason = theirs.fallback_reason;
    if (IsSlowerPath(theirs.gpu_path, row->result.gpu_path)) row->result.gpu_path = theirs.gpu_path;
    if (row->flow.source != row->flow.caller()) row->result.interface = theirs.interface;
    row->receiver_extra_mib = outcomes.at(row->flow.destination).extra_mib;
    for (int agent : {row->flow.source, row->flow.destination})
      gib_moved[agent] += row->InGib(row->result.messages);
  }
  const bool has_background =
      std::ranges::any_of(rows, [](Row* row) { return row->flow.is_background; });
  for (Row* row : rows) {
    if (has_background && !row->flow.is_background) continue;  // Its CPU share is unknown.
    const auto cost = [&](int agent) { return outcomes.at(agent).cpu_seconds / gib_moved[agent]; };
    if (row->flow.bytes > 0)
      row->cpu_s_per_gib = cost(row->flow.source) + cost(row->flow.destination);
  }
}

}  // namespace

std::vector<Row> RunTrial(const Plan& plan, const Trial& trial, AgentGroup& group,
                          const std::stop_token& cancel) {
  const std::vector<Agent>& agents = group.agents();
  const auto nic_of = [&](int agent) {
    return trial.nics.contains(agent) ? trial.nics.at(agent).name : "";
  };
  std::vector<Row> rows;
  rows.reserve(trial.flows.size());
  std::vector<Row*> running;
  std::vector<Flow> flows;
  for (const Flow& flow : trial.flows) {
    const Agent& source = agents[flow.source];
    const Agent& destination = agents[flow.destination];
    absl::Status status = source.lost;
    status.Update(destination.lost);
    status.Update(trial.error);
    rows.push_back({flow, nic_of(flow.source), nic_of(flow.destination),
                    SameHost(source.host_info, destination.host_info),
                    Printable(Std(status.message()))});
    if (!status.ok()) continue;
    running.push_back(&rows.back());
    flows.push_back(flow);
  }

  const Assignments assignments = Assign(plan, flows, trial.nics, agents);
  absl::Status status = CheckMemory(assignments, agents);
  if (status.ok()) {
    const absl::StatusOr<AgentResults> outcomes = CallAgents(plan, assignments, group, cancel);
    status = outcomes.status();
    if (outcomes.ok()) FillIn(running, *outcomes);
  }
  const std::string error = WithAgentNames(std::string(status.message()), assignments, agents);
  for (Row* row : running) {
    row->error = error;
    row->result.fallback_reason = WithAgentNames(row->result.fallback_reason, assignments, agents);
  }
  return rows;
}

}  // namespace tensorferry::bench
