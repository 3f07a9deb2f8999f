#pragma once

#include "control/sessions/session_table.h"

namespace tensorferry {

// The master's part in graphs. Not thread-safe.
class GraphPlanner {
 public:
  GraphPlanner(const WorkerRegistry& registry, const SessionTable& table, GraphRules rules = {})
      : registry_(registry), table_(table), rules_(std::move(rules)) {}

  // Puts the nodes into `change`, on its new members and those of `record`, which may be null.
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
