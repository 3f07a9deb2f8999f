// What the master does with graphs. GraphRules describes each.
#pragma once

#include "control/sessions/placed_graph.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {

absl::StatusOr<std::vector<v1::PlacedNode>> PlaceNodes(const v1::Graph& added,
                                                       const PlacedGraph& existing,
                                                       const GraphRules::Hosts& hosts);

absl::StatusOr<v1::StepPlan> CutStep(const v1::PlanStepRequest& request, const PlacedGraph& graph,
                                     const GraphRules::Hosts& hosts);

inline GraphRules MakeGraphRules() {
  return {PlaceNodes, CutStep, {BuiltinSignatures().begin(), BuiltinSignatures().end()}};
}

}  // namespace tensorferry
