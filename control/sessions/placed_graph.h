// A session's graph as the master keeps it, and the rules that graph/ supplies for it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

#include "base/device_name.h"
#include "proto/control.pb.h"

namespace tensorferry {

// The nodes in topological order. A SessionRecord owns it.
class PlacedGraph {
 public:
  size_t size() const { return nodes_.size(); }
  const v1::PlacedNode& operator[](size_t index) const { return nodes_[index]; }
  std::optional<uint32_t> Find(absl::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? std::nullopt : std::optional(found->second);
  }

  void Add(const v1::PlacedNode& node) {
    by_name_.emplace(node.node().name(), nodes_.size());
    nodes_.push_back(node);
  }

 private:
  std::vector<v1::PlacedNode> nodes_;
  absl::flat_hash_map<std::string, uint32_t> by_name_;
};

using OpSignatures = google::protobuf::RepeatedPtrField<v1::OpSignature>;

// A member on which nodes may run.
struct GraphHost {
  const v1::Member* member;
  const OpSignatures* ops;  // Besides the built-in ones.
};

struct GraphRules {
  using Hosts = std::vector<GraphHost>;

  // Checks and places `added`, and returns its nodes in an order fit for `existing`.
  std::function<absl::StatusOr<std::vector<v1::PlacedNode>>(
      const v1::Graph& added, const PlacedGraph& existing, const Hosts& hosts)>
      place;
  // Prunes the graph for one step, and partitions it by worker.
  std::function<absl::StatusOr<v1::StepPlan>(const v1::PlanStepRequest& request,
                                             const PlacedGraph& graph, const Hosts& hosts)>
      plan;
  OpSignatures builtin_ops;
};

}  // namespace tensorferry
