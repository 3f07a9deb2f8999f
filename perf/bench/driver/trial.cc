#include "perf/bench/trial.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "absl/strings/str_replace.h"

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "perf/bench/flow_end.h"

namespace tensorferry::bench {
namespace {

using namespace std::chrono_literals;
using Assignments = std::map<int, Assignment>;
using Outcomes = std::map<int, Outcome>;

// How long an error that may only echo another waits for that one.
constexpr Nanos kWaitForCause = 10s;

// Its place among the agents of its machine.
int PlaceOf(int agent, const std::vector<Agent>& agents) {
  return static_cast<int>(std::count_if(
      agents.begin(), agents.begin() + agent,
      [&](const Agent& a) { return a.survey.machine == agents[agent].survey.machine; }));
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
  common.rdma_devices = plan.rdma.devices;
  if (plan.rdma.rails != RdmaOptions().rails) common.rdma_rails = plan.rdma.rails;
  common.rdma_gid_index = plan.rdma.gid_index.value_or(-1);
  common.rdma_service_level = plan.rdma.service_level.value_or(-1);
  common.rdma_traffic_class = plan.rdma.traffic_class.value_or(-1);
  common.gpu_is_a_turn = !plan.placement.gpu;
  common.allow_staging = plan.allow_staging;

  Assignments assignments;
  for (int agent : AgentsOf(flows)) {
    Assignment& own = assignments[agent] = common;
    own.agent = agent;
    if (plan.placement.on_gpu) own.gpu = plan.placement.gpu.value_or(PlaceOf(agent, agents));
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
    const Survey& survey = agents[agent].survey;
    const std::string host = survey.machine + survey.network;
    free[host] = std::max(free[host], survey.free_mib * 0x1p20);
    for (const Flow& flow : assignment.flows)
      needed[host] += static_cast<double>(BufferBytes(flow, flow.caller() == agent));
    if (needed[host] <= free[host]) continue;
    return Error(absl::StatusCode::kResourceExhausted, "the buffers would not fit the memory of ",
                 survey.host, "; lower the size or --window");
  }
  return absl::OkStatus();
}

// An agent that fails leaves the trial, which its peers report as errors of these kinds.
bool MayBeAnEcho(absl::StatusCode code) {
  return code == absl::StatusCode::kUnavailable || code == absl::StatusCode::kAborted ||
         code == absl::StatusCode::kCancelled;
}

// Asks all at once, and returns their outcomes or else the failure that caused the others.
absl::StatusOr<Outcomes> AskAll(const Plan& plan, const Assignments& assignments, Fleet& fleet,
                                const std::stop_token& cancel) {
  // A pass that outlasts its seconds still ends within its last transfers' timeouts.
  const absl::Duration timeout =
      absl::Seconds(2 * plan.seconds + (plan.repeats + 4) * plan.timeout_seconds);
  std::mutex mutex;
  std::condition_variable_any answered;
  Outcomes outcomes;
  absl::Status failure;
  bool cause_is_known = false;
  Instant give_up = kNever;

  const auto ask = [&](const std::stop_token& stop, int agent) {
    const absl::StatusOr<nlohmann::json> answer =
        fleet.Ask(agent, ToText(assignments.at(agent)), timeout, stop);
    const std::lock_guard lock(mutex);
    const Outcome& outcome = outcomes[agent] = answer.value_or(Outcome()).get<Outcome>();
    const absl::Status status =
        answer.ok() ? WithContext("on " + fleet.agents()[agent].name, {outcome.code, outcome.error})
                    : answer.status();
    if (!status.ok() && !cause_is_known && !stop.stop_requested()) {
      cause_is_known = !answer.ok() || !outcome.joined || !MayBeAnEcho(outcome.code);
      if (cause_is_known || failure.ok()) failure = status;
      give_up = std::min(give_up, Now() + (cause_is_known ? 0s : kWaitForCause));
    }
    answered.notify_all();
  };
  std::vector<std::jthread> askers;
  for (const auto& [agent, assignment] : assignments) askers.emplace_back(ask, agent);
  {
    std::unique_lock lock(mutex);
    while (outcomes.size() < assignments.size() && Now() < give_up && !cancel.stop_requested()) {
      answered.wait_until(lock, cancel, give_up,
                          [&, seen = outcomes.size()] { return outcomes.size() != seen; });
    }
  }
  for (std::jthread& asker : askers) asker.request_stop();
  askers.clear();
  if (cancel.stop_requested()) return absl::CancelledError("interrupted");
  if (!failure.ok()) return failure;
  return outcomes;
}

// Users know the agents, not the workers that they start for a trial.
std::string InAgentsNames(const std::string& text, const Assignments& assignments,
                          const std::vector<Agent>& agents) {
  std::vector<std::pair<std::string, std::string>> names;
  for (const auto& [agent, assignment] : assignments)
    names.emplace_back(TrialWorkerName(assignment.trial, agent), agents[agent].name);
  return Printable(absl::StrReplaceAll(text, names));
}

void FillIn(const std::vector<Row*>& rows, const Outcomes& outcomes) {
  std::map<int, size_t> next_end;
  std::map<int, double> gib_moved;
  for (Row* row : rows) {
    const auto next_of = [&](int agent) { return outcomes.at(agent).ends.at(next_end[agent]++); };
    row->result = next_of(row->flow.caller());
    // The two agree, except for what only one end had to do.
    const EndResult theirs = next_of(row->flow.responder());
    if (theirs.fallback_reason.size() > row->result.fallback_reason.size())
      row->result.fallback_reason = theirs.fallback_reason;
    if (IsSlowerPath(theirs.gpu_path, row->result.gpu_path)) row->result.gpu_path = theirs.gpu_path;
    if (row->flow.source != row->flow.caller()) row->result.interface = theirs.interface;
    row->receiver_extra_mib = outcomes.at(row->flow.destination).extra_mib;
    for (int agent : {row->flow.source, row->flow.destination})
      gib_moved[agent] += row->InGib(row->result.messages);
  }
  const bool has_load = std::ranges::any_of(rows, [](Row* row) { return row->flow.is_background; });
  for (Row* row : rows) {
    if (has_load && !row->flow.is_background) continue;  // Its share of the time is unknown.
    const auto cost = [&](int agent) { return outcomes.at(agent).cpu_seconds / gib_moved[agent]; };
    if (row->flow.bytes > 0)
      row->cpu_s_per_gib = cost(row->flow.source) + cost(row->flow.destination);
  }
}

}  // namespace

std::vector<Row> RunTrial(const Plan& plan, const Trial& trial, Fleet& fleet,
                          const std::stop_token& cancel) {
  const std::vector<Agent>& agents = fleet.agents();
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
    status.Update(trial.impossible);
    rows.push_back({flow, nic_of(flow.source), nic_of(flow.destination),
                    SameHost(source.survey, destination.survey), Printable(Std(status.message()))});
    if (!status.ok()) continue;
    running.push_back(&rows.back());
    flows.push_back(flow);
  }

  const Assignments assignments = Assign(plan, flows, trial.nics, agents);
  absl::Status status = CheckMemory(assignments, agents);
  if (status.ok()) {
    const absl::StatusOr<Outcomes> outcomes = AskAll(plan, assignments, fleet, cancel);
    status = outcomes.status();
    if (outcomes.ok()) FillIn(running, *outcomes);
  }
  const std::string error = InAgentsNames(std::string(status.message()), assignments, agents);
  for (Row* row : running) {
    row->error = error;
    row->result.fallback_reason = InAgentsNames(row->result.fallback_reason, assignments, agents);
  }
  return rows;
}

}  // namespace tensorferry::bench
