// The master's placement and partitioning of graphs. GraphRules describes both functions.
#pragma once

#include "control/sessions/placed_graph.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {

absl::StatusOr<std::vector<v1::PlacedNode>> PlaceNodes(const v1::Graph& added,
                                                       const PlacedGraph& existing,
                                                       const GraphRules::Hosts& hosts);

absl::StatusOr<v1::StepPlan> PartitionStep(const v1::PlanStepRequest& request,
                                           const PlacedGraph& graph,
                                           const GraphRules::Hosts& hosts);

inline GraphRules MakeGraphRules() {
  return {PlaceNodes, PartitionStep, {BuiltinSignatures().begin(), BuiltinSignatures().end()}};
}

}  // namespace tensorferry
