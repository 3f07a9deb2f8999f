// Draws graphs and step plans in Graphviz's DOT language.
#pragma once

#include <string>

#include "proto/graph.pb.h"

namespace tensorferry {

std::string ToDot(const v1::Graph& graph);
std::string ToDot(const v1::StepPlan& plan);

}  // namespace tensorferry
