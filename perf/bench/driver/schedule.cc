#include "perf/bench/driver/schedule.h"

#include <algorithm>
#include <set>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry::bench {
namespace {

using Links = std::vector<std::pair<int, int>>;

int DefaultWindow(uint64_t bytes) {
  constexpr uint64_t kBytesInFlight = 4 << 20;
  // For messages this long, the round trip between two of them is negligible.
  if (bytes > 4 * kBytesInFlight) return 1;
  return static_cast<int>(
      std::clamp<uint64_t>(kBytesInFlight / std::max<uint64_t>(bytes, 1), 2, 256));
}

bool IsScenario(Workload work) { return work == Workload::kKv || work == Workload::kWeights; }

std::vector<uint64_t> SizesOf(const Plan& plan, Workload work) {
  if (!plan.sizes.empty()) return plan.sizes;
  if (IsScenario(work)) return {64 << 20};
  if (plan.pattern == Pattern::kPair) return {8, 64 << 10, 1 << 20, 64 << 20};
  return {work == Workload::kPingPong ? 8U : 4U << 20};
}

// Returns each trial's links.
std::vector<Links> LinksOf(const Plan& plan, int count) {
  Links links;
  // By distance, so that neighbours in the list have no agent in common.
  for (int distance = 1; distance < count; ++distance) {
    for (int source = 0; source < count; ++source) {
      const int destination = (source + distance) % count;
      const bool wanted = plan.pattern == Pattern::kPair     ? source == 0 && destination == 1
                          : plan.pattern == Pattern::kFanOut ? source == 0
                          : plan.pattern == Pattern::kFanIn
                              ? destination == 0
                              : !plan.both_ways || source < destination;
      if (wanted) links.emplace_back(source, destination);
    }
  }
  if (plan.pattern != Pattern::kAllPairs) return {links};
  std::vector<Links> apart;
  for (const auto& link : links) apart.push_back({link});
  return apart;
}

bool NicMatches(const std::string& wanted, const Nic& nic) {
  return nic.name == wanted || (nic.is_rdma() && nic.name.starts_with(wanted + ":"));
}

std::vector<Nic> NicsOf(const Plan& plan, const Agent& agent) {
  std::vector<Nic> nics = agent.host_info.nics;
  if (plan.nics != std::vector<std::string>{"all"}) {
    std::erase_if(nics, [&](const Nic& nic) {
      return std::ranges::none_of(plan.nics,
                                  [&](const auto& name) { return NicMatches(name, nic); });
    });
    return nics;
  }
  const bool rdma =
      plan.transport == Transport::kRdma ||
      (plan.transport == Transport::kAuto && std::ranges::any_of(nics, &Nic::is_rdma));
  std::erase_if(nics, [&](const Nic& nic) { return nic.is_rdma() != rdma; });
  return nics;
}

// Detects an interface such as Docker's bridge, which has the same address on every host.
bool UsesHostLocalAddress(const Trial& trial, const std::vector<Agent>& agents) {
  std::map<std::string, const HostInfo*> holders;
  for (const auto& [agent, nic] : trial.nics) {
    const HostInfo& own = agents[agent].host_info;
    const HostInfo& first = *holders.emplace(nic.address, &own).first->second;
    if (!nic.is_rdma() && !SameHost(first, own)) return true;
  }
  return false;
}

// A trial for each NIC of the first source. The others use the one of that name, or else the one
// at the same index.
std::vector<Trial> SplitByNic(const Plan& plan, const Trial& whole,
                              const std::vector<Agent>& agents) {
  const auto lacks = [&](int agent, const std::string& what) {
    std::vector<std::string> names;
    for (const Nic& nic : agents[agent].host_info.nics) names.push_back(nic.name);
    if (!agents[agent].lost.ok()) return agents[agent].lost;
    return Error(absl::StatusCode::kNotFound, agents[agent].name, " has no NIC to match ",
                 Quoted(what), "; these are up: ", ListNames(names));
  };
  const int leader = whole.flows[0].source;
  const std::vector<Nic> leading = NicsOf(plan, agents[leader]);
  std::vector<Trial> trials;
  for (const std::string& wanted : plan.nics) {
    const auto fits = [&](const Nic& nic) { return wanted == "all" || NicMatches(wanted, nic); };
    if (std::ranges::none_of(leading, fits))
      trials.push_back({whole.flows, {{leader, {wanted}}}, lacks(leader, wanted)});
  }
  for (size_t place = 0; place < leading.size(); ++place) {
    Trial trial = whole;
    for (int agent : AgentsOf(whole.flows)) {
      const std::vector<Nic> own = NicsOf(plan, agents[agent]);
      const auto named = std::ranges::find(own, leading[place].name, &Nic::name);
      if (named != own.end()) {
        trial.nics[agent] = *named;
      } else if (own.size() == leading.size() && own[place].is_rdma() == leading[place].is_rdma()) {
        trial.nics[agent] = own[place];
      } else {
        trial.error = lacks(agent, leading[place].name);
      }
    }
    if (!UsesHostLocalAddress(trial, agents)) trials.push_back(std::move(trial));
  }
  return trials;
}

}  // namespace

std::vector<Flow> Sweep(const Plan& plan) {
  std::vector<Workload> workloads = plan.workloads;
  if (workloads.empty()) workloads = {Workload::kSend};
  if (plan.workloads.empty() && plan.pattern == Pattern::kPair)
    workloads.push_back(Workload::kPingPong);
  std::vector<Flow> sweep;
  for (Workload work : workloads) {
    for (uint64_t bytes : SizesOf(plan, work)) {
      Flow flow{.work = work, .bytes = bytes};
      if (work != Workload::kPingPong && !IsScenario(work))
        flow.window = plan.window.value_or(DefaultWindow(bytes));
      if (work == Workload::kKv) {
        flow.block_size = std::clamp<uint64_t>(bytes / 8 * 8, 8, plan.block_size);
        flow.bytes = std::max<uint64_t>(bytes / flow.block_size, 1) * flow.block_size;
      }
      sweep.push_back(flow);
    }
  }
  return sweep;
}

std::vector<Trial> TrialsOf(const Plan& plan, const Flow& kind, const std::vector<Agent>& agents) {
  std::vector<Trial> trials;
  for (const Links& links : LinksOf(plan, static_cast<int>(agents.size()))) {
    Trial trial;
    const auto add = [&](int source, int destination) {
      Flow& flow = trial.flows.emplace_back(kind);
      flow.source = source;
      flow.destination = destination;
      if (plan.background == 0) return;
      trial.flows.push_back({source, destination, Workload::kSend, plan.background,
                             DefaultWindow(plan.background), 0, /*is_background=*/true});
    };
    for (const auto& [source, destination] : links) {
      add(source, destination);
      if (plan.both_ways) add(destination, source);
    }
    std::ranges::move(plan.nics.empty() ? std::vector{trial} : SplitByNic(plan, trial, agents),
                      std::back_inserter(trials));
  }
  return trials;
}

std::vector<std::vector<Trial>> IntoRounds(std::vector<Trial> trials,
                                           const std::vector<Agent>& agents) {
  std::vector<std::vector<Trial>> rounds;
  std::vector<std::set<std::string_view>> busy;
  for (Trial& trial : trials) {
    std::set<std::string_view> machines;
    for (int agent : AgentsOf(trial.flows)) machines.insert(agents[agent].host_info.machine);
    const auto is_free = [&](const auto& taken) {
      return std::ranges::none_of(machines, [&](auto machine) { return taken.contains(machine); });
    };
    const size_t round = std::ranges::find_if(busy, is_free) - busy.begin();
    rounds.resize(std::max(rounds.size(), round + 1));
    busy.resize(rounds.size());
    rounds[round].push_back(std::move(trial));
    busy[round].merge(machines);
  }
  return rounds;
}

}  // namespace tensorferry::bench
