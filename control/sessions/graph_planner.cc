#include "control/sessions/graph_planner.h"

#include <map>

#include "base/status.h"

namespace tensorferry {

const OpSignatures* GraphPlanner::OpsOf(const v1::Worker& worker) const {
  const WorkerRegistry::Entry* entry = registry_.Find(worker.incarnation());
  return entry != nullptr ? &entry->ops : &v1::RegisterRequest::default_instance().ops();
}

GraphRules::Hosts GraphPlanner::HostsOf(const SessionRecord& record) const {
  GraphRules::Hosts hosts;
  for (const auto& [id, member] : record.members()) hosts.push_back(HostOf(member.stored.member()));
  return hosts;
}

absl::Status GraphPlanner::Place(const v1::Graph& graph, const SessionRecord* record,
                                 SessionChange& change) const {
  if (graph.node().empty()) return absl::OkStatus();
  GraphRules::Hosts hosts = record != nullptr ? HostsOf(*record) : GraphRules::Hosts();
  for (const v1::StoredMember& added : change.members) hosts.push_back(HostOf(added.member()));
  const PlacedGraph none;
  FERRY_ASSIGN_OR_RETURN(change.nodes,
                         rules_.place(graph, record != nullptr ? record->graph() : none, hosts));
  return absl::OkStatus();
}

absl::StatusOr<v1::PlanStepResponse> GraphPlanner::PlanStep(
    const v1::PlanStepRequest& request) const {
  FERRY_ASSIGN_OR_RETURN(const SessionRecord* record,
                         table_.SessionOfCaller(request.caller(), request.member_id()));
  v1::PlanStepResponse response;
  FERRY_ASSIGN_OR_RETURN(*response.mutable_plan(),
                         rules_.plan(request, record->graph(), HostsOf(*record)));
  return response;
}

absl::StatusOr<v1::ListOpsResponse> GraphPlanner::ListOps(const v1::ListOpsRequest& request) const {
  FERRY_ASSIGN_OR_RETURN(const auto workers, table_.ListWorkers(request.session()));
  // Workers may give one name different signatures.
  std::map<std::pair<std::string, std::string>, v1::ListOpsResponse::Entry> entries;
  const auto entry_of = [&](const v1::OpSignature& op) -> v1::ListOpsResponse::Entry& {
    v1::ListOpsResponse::Entry& entry = entries[{op.name(), op.SerializeAsString()}];
    if (!entry.has_signature()) *entry.mutable_signature() = op;
    return entry;
  };
  for (const v1::OpSignature& op : rules_.builtin_ops) entry_of(op);
  for (const auto& [name, worker] : workers) {
    for (const v1::OpSignature& op : *OpsOf(*worker)) entry_of(op).add_workers(name.ToString());
  }
  v1::ListOpsResponse response;
  for (auto& [key, entry] : entries) *response.add_ops() = std::move(entry);
  return response;
}

}  // namespace tensorferry
