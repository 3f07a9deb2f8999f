// Prunes a graph to the nodes that one step needs, and partitions those into a part for each
// worker. An edge between two devices becomes a send and a receive.

#include <algorithm>
#include <bitset>
#include <map>
#include <tuple>

#include "base/limits.h"
#include "graph/nodes.h"
#include "graph/planner/device_chooser.h"
#include "graph/planner/rules.h"

namespace tensorferry {
namespace {

using Placement = DeviceChooser::Placement;
using Host = DeviceChooser::Host;

struct Output {
  friend auto operator<=>(const Output&, const Output&) = default;

  uint32_t node;
  uint32_t index;
};

struct PartBuilder {
  struct Position {
    uint32_t node;
    uint32_t first_output;
  };

  Position Add(v1::PartNode node, DeviceId device, uint32_t outputs) {
    node.set_device(ToString(device));
    node.set_output_count(outputs);
    *part.add_nodes() = std::move(node);
    return {static_cast<uint32_t>(part.nodes_size() - 1),
            std::exchange(output_count, output_count + outputs)};
  }

  v1::Part part;
  uint32_t output_count = 0;
};

class Partitioner {
 public:
  Partitioner(const PlacedGraph& graph, const GraphRules::Hosts& hosts)
      : graph_(graph), chooser_(hosts) {
    for (const GraphHost& host : hosts) {
      plan_.set_session_version(std::max(plan_.session_version(), host.member->joined_version()));
    }
  }

  absl::StatusOr<v1::StepPlan> Run(const v1::PlanStepRequest& request) {
    if (request.fetches().empty() && request.targets().empty()) {
      return Invalid("a step needs a fetch or a target");
    }
    const bool partial = request.purpose() == v1::PlanStepRequest::PARTIAL_RUN;
    if (partial) {
      FERRY_RETURN_IF_ERROR(CheckCount("feeds", request.feeds_size(), kMaxPartialFeeds));
    }
    for (const std::string& name : request.feeds()) FERRY_RETURN_IF_ERROR(AddFeed(name));
    std::vector<Output> fetches;
    for (const std::string& name : request.fetches()) {
      FERRY_ASSIGN_OR_RETURN(fetches.emplace_back(), FindOutput("fetch", name));
      if (!feeds_.contains(fetches.back())) MarkNeeded(fetches.back().node);
    }
    for (const std::string& name : request.targets()) {
      FERRY_ASSIGN_OR_RETURN(const Output target, FindNode("target", name));
      if (request.purpose() == v1::PlanStepRequest::DELIVERY &&
          BuiltinAt(target.node) == Builtin::kConstant) {
        needed_.try_emplace(target.node);
      }
      if (!IsFedPlaceholder(target.node)) MarkNeeded(target.node);
    }
    for (auto& [number, needed] : needed_) {
      FERRY_RETURN_IF_ERROR(AtNode(graph_[number].node().name(), AddNode(number, needed)));
    }
    for (int i = 0; i < request.fetches_size(); ++i) {
      FERRY_RETURN_IF_ERROR(AddFetch(request.fetches(i), fetches[i]));
    }
    if (partial) ListFeedsOfFetches(fetches);
    for (auto& [host, builder] : builders_) {
      builder.part.set_worker(host->name());
      builder.part.set_member_id(host->member->id());
      *plan_.add_parts() = std::move(builder.part);
    }
    return std::move(plan_);
  }

 private:
  struct Needed {
    std::vector<Output> inputs;
    std::vector<uint32_t> after;
    std::optional<uint32_t> variable;
    Placement placement;
    PartBuilder::Position position = {};
  };

  // Pruning.

  absl::StatusOr<Output> FindNode(const char* role, const std::string& text) const {
    FERRY_ASSIGN_OR_RETURN(const InputName name, InputName::Parse(text));
    const std::optional<uint32_t> node = graph_.Find(name.node);
    if (node && !name.is_control) return Output{*node, name.output};
    return Error(absl::StatusCode::kNotFound, "the ", role, " ", Quoted(text),
                 " names no node of the session's graph");
  }

  absl::StatusOr<Output> FindOutput(const char* role, const std::string& text) const {
    FERRY_ASSIGN_OR_RETURN(const Output output, FindNode(role, text));
    const uint32_t count = graph_[output.node].dtypes_size();
    if (output.index < count) return output;
    return Invalid("the ", role, " ", Quoted(text), " names a node with ", count, " outputs",
                   count == 0 ? "; such a node can be a target" : "");
  }

  std::optional<Builtin> BuiltinAt(uint32_t node) const {
    return FindBuiltin(graph_[node].node().op());
  }
  bool IsFedPlaceholder(uint32_t node) const {
    return feeds_.contains({node, 0}) && BuiltinAt(node) == Builtin::kPlaceholder;
  }

  absl::Status AddFeed(const std::string& name) {
    FERRY_ASSIGN_OR_RETURN(const Output output, FindOutput("feed", name));
    if (!feeds_.emplace(output, plan_.feeds_size()).second) {
      return Invalid(Quoted(name), " is fed twice");
    }
    v1::StepPlan::Feed& feed = *plan_.add_feeds();
    feed.set_tensor(name);
    feed.set_dtype(graph_[output.node].dtypes(static_cast<int>(output.index)));
    if (!BuiltinAt(output.node)) return absl::OkStatus();
    for (const v1::Attr& attr : graph_[output.node].node().attr()) {
      if (attr.name() == "shape") *feed.mutable_shape() = attr.integers();
    }
    return absl::OkStatus();
  }

  void MarkNeeded(uint32_t root) {
    for (std::vector<uint32_t> stack = {root}; !stack.empty();) {
      const uint32_t number = stack.back();
      stack.pop_back();
      const auto [entry, is_new] = needed_.try_emplace(number);
      if (!is_new) continue;
      Needed& needed = entry->second;
      for (const std::string& text : graph_[number].node().input()) {
        const InputName name = InputName::Parse(text).value_or(InputName());
        const Output input{graph_.Find(name.node).value_or(0), name.output};
        if (name.is_control) {
          if (!IsFedPlaceholder(input.node)) stack.push_back(needed.after.emplace_back(input.node));
        } else if (!needed.variable && IsAssignment(BuiltinAt(number))) {
          needed.variable = input.node;
        } else if (!feeds_.contains(needed.inputs.emplace_back(input))) {
          stack.push_back(input.node);
        }
      }
    }
  }

  void ListFeedsOfFetches(const std::vector<Output>& fetches) {
    using Feeds = std::bitset<kMaxPartialFeeds>;
    absl::flat_hash_map<uint32_t, Feeds> by_node;
    const auto needs_of = [&](const Output& output) {
      const auto fed = feeds_.find(output);
      return fed != feeds_.end() ? Feeds().set(fed->second) : by_node.at(output.node);
    };
    for (const auto& [number, needed] : needed_) {
      Feeds feeds;
      for (const Output& input : needed.inputs) feeds |= needs_of(input);
      for (uint32_t earlier : needed.after) feeds |= by_node.at(earlier);
      by_node[number] = feeds;
    }
    for (int i = 0; i < plan_.fetches_size(); ++i) {
      const Feeds feeds = needs_of(fetches[i]);
      for (int feed = 0; feed < plan_.feeds_size(); ++feed) {
        if (feeds[feed]) plan_.mutable_fetches(i)->add_needs(feed);
      }
    }
  }

  // Partitioning.

  // A node whose worker has left goes to another that fits, unless its state was on that worker.
  absl::StatusOr<Placement> PlacementFor(uint32_t number, const std::optional<Placement>& near) {
    const v1::PlacedNode& placed = graph_[number];
    if (const std::optional<Placement> placement = chooser_.PlacementOf(placed)) return *placement;
    const std::optional<Builtin> op = BuiltinAt(number);
    absl::StatusOr<Placement> other = op == Builtin::kVariable || IsAssignment(op)
                                          ? Invalid("a variable cannot move")
                                          : chooser_.Choose(placed.node(), near);
    if (other.ok()) return other;
    return Error(absl::StatusCode::kUnavailable, "it was placed on ", placed.worker(),
                 placed.device(), ", which is gone or has lost its op, and ",
                 other.status().message());
  }

  absl::Status AddNode(uint32_t number, Needed& needed) {
    if (BuiltinAt(number) == Builtin::kPlaceholder) return Invalid("this placeholder must be fed");
    std::optional<Placement> near;
    if (!needed.inputs.empty() && !feeds_.contains(needed.inputs[0])) {
      near = needed_.at(needed.inputs[0].node).placement;
    }
    FERRY_ASSIGN_OR_RETURN(needed.placement, PlacementFor(number, near));
    v1::PartNode node;
    v1::Node& op = *node.mutable_op() = graph_[number].node();
    op.clear_input();
    op.clear_device();
    if (op.value().has_held() && chooser_.FindHost(op.value().held().worker()) == nullptr) {
      op.mutable_value()->mutable_held()->clear_worker();
    }
    if (needed.variable) *node.mutable_variable() = graph_[*needed.variable].node();
    for (const Output& input : needed.inputs) node.add_inputs(RouteOutput(input, needed.placement));
    for (uint32_t earlier : needed.after)
      node.add_after(RouteControlEdge(earlier, needed.placement));
    needed.position = builders_[needed.placement.host].Add(std::move(node), needed.placement.device,
                                                           graph_[number].dtypes_size());
    return absl::OkStatus();
  }

  absl::Status AddFetch(const std::string& name, const Output& output) {
    FERRY_ASSIGN_OR_RETURN(const Placement placement, feeds_.contains(output)
                                                          ? PlacementFor(output.node, std::nullopt)
                                                          : needed_.at(output.node).placement);
    v1::StepPlan::Fetch& fetch = *plan_.add_fetches();
    fetch.set_tensor(name);
    fetch.mutable_edge()->set_key(NewKey(output.node));
    fetch.mutable_edge()->set_peer(placement.host->name());
    v1::PartNode send;
    send.mutable_send()->set_key(fetch.edge().key());
    send.add_inputs(RouteOutput(output, placement));
    builders_[placement.host].Add(std::move(send), placement.device, 0);
    return absl::OkStatus();
  }

  // Makes `output` available at `placement`, and returns its number in that worker's part.
  uint32_t RouteOutput(const Output& output, const Placement& placement) {
    const auto fed = feeds_.find(output);
    const Needed* source = fed == feeds_.end() ? &needed_.at(output.node) : nullptr;
    const uint32_t at_source = source != nullptr ? source->position.first_output + output.index : 0;
    if (source != nullptr && source->placement == placement) return at_source;
    const auto [entry, is_new] = routed_outputs_.try_emplace(
        {output, placement.host, placement.device.type, placement.device.index});
    if (!is_new) return entry->second;
    v1::PartNode send;
    send.add_inputs(at_source);
    const PartBuilder::Position position =
        AddSendAndReceive(output.node, source, std::move(send), placement,
                          source == nullptr ? plan_.mutable_feeds(fed->second) : nullptr);
    return entry->second = position.first_output;
  }

  // Returns a node of the part at `placement` that ends once `earlier` has.
  uint32_t RouteControlEdge(uint32_t earlier, const Placement& placement) {
    const Needed& source = needed_.at(earlier);
    if (source.placement.host == placement.host) return source.position.node;
    const auto [entry, is_new] = routed_controls_.try_emplace({earlier, placement.host});
    if (!is_new) return entry->second;
    v1::PartNode send;
    send.add_after(source.position.node);
    return entry->second =
               AddSendAndReceive(earlier, &source, std::move(send), placement, nullptr).node;
  }

  // Adds a receive, and either `send` at the source or an edge to the feed.
  PartBuilder::Position AddSendAndReceive(uint32_t node, const Needed* source, v1::PartNode send,
                                          const Placement& to, v1::StepPlan::Feed* feed) {
    v1::PartNode receive;
    receive.mutable_receive()->set_key(NewKey(node));
    v1::Edge& edge = source != nullptr ? *send.mutable_send() : *feed->add_edges();
    edge.set_key(receive.receive().key());
    edge.set_peer(to.host->name() + to.device_name());
    if (source != nullptr) {
      receive.mutable_receive()->set_peer(source->placement.host->name());
      builders_[source->placement.host].Add(std::move(send), source->placement.device, 0);
    }
    return builders_[to.host].Add(std::move(receive), to.device, 1);
  }

  std::string NewKey(uint32_t node) {
    return absl::StrCat(graph_[node].node().name(), "#", ++edge_count_);
  }

  const PlacedGraph& graph_;
  DeviceChooser chooser_;
  v1::StepPlan plan_;
  std::map<Output, int> feeds_;
  std::map<uint32_t, Needed> needed_;  // In the graph's order, so inputs come first.
  std::map<const Host*, PartBuilder> builders_;
  std::map<std::tuple<Output, const Host*, DeviceType, int>, uint32_t> routed_outputs_;
  std::map<std::pair<uint32_t, const Host*>, uint32_t> routed_controls_;
  int edge_count_ = 0;
};

}  // namespace

absl::StatusOr<v1::StepPlan> PartitionStep(const v1::PlanStepRequest& request,
                                           const PlacedGraph& graph,
                                           const GraphRules::Hosts& hosts) {
  return Partitioner(graph, hosts).Run(request);
}

}  // namespace tensorferry
