#pragma once

#include "control/sessions/session_table.h"

namespace tensorferry {

// Places graph nodes and plans steps, by applying GraphRules to a session's members. MasterCore
// owns it. It runs under the master's mutex.
class GraphPlanner {
 public:
  GraphPlanner(const WorkerRegistry& registry, const SessionTable& table, GraphRules rules = {})
      : registry_(registry), table_(table), rules_(std::move(rules)) {}

  // Adds the placed nodes to `change`. They may go to its new members or to those of `record`.
  absl::Status Place(const v1::Graph& graph, const SessionRecord* record,
                     SessionChange& change) const;
  absl::StatusOr<v1::PlanStepResponse> PlanStep(const v1::PlanStepRequest& request) const;
  absl::StatusOr<v1::ListOpsResponse> ListOps(const v1::ListOpsRequest& request) const;

 private:
  const OpSignatures* OpsOf(const v1::Worker& worker) const;
  GraphHost HostOf(const v1::Member& member) const { return {&member, OpsOf(member.worker())}; }
  GraphRules::Hosts HostsOf(const SessionRecord& record) const;

  const WorkerRegistry& registry_;
  const SessionTable& table_;
  const GraphRules rules_;
};

}  // namespace tensorferry
