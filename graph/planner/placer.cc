// Checks new nodes, and gives each a device and its outputs' dtypes.

#include <algorithm>

#include "base/limits.h"
#include "graph/nodes.h"
#include "graph/planner/device_chooser.h"
#include "graph/planner/rules.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

using Placement = DeviceChooser::Placement;

// Nodes are numbered in one sequence: the existing ones, then the added ones as they were given.
class Placer {
 public:
  Placer(const v1::Graph& added, const PlacedGraph& existing, const GraphRules::Hosts& hosts)
      : existing_(existing), chooser_(hosts), added_(added.node_size()) {
    for (int i = 0; i < added.node_size(); ++i) *added_[i].placed.mutable_node() = added.node(i);
  }

  absl::StatusOr<std::vector<v1::PlacedNode>> Run() {
    FERRY_RETURN_IF_ERROR(CheckCount("nodes", existing_.size() + added_.size(), kMaxNodes));
    for (Added& each : added_) FERRY_RETURN_IF_ERROR(AtNode(each.name(), AddName(each)));
    for (Added& each : added_) FERRY_RETURN_IF_ERROR(AtNode(each.name(), ResolveInputs(each)));
    FERRY_ASSIGN_OR_RETURN(const std::vector<Added*> order, Sort());
    for (Added* each : order) FERRY_RETURN_IF_ERROR(AtNode(each->name(), Place(*each)));
    std::vector<v1::PlacedNode> nodes;
    for (Added* each : order) {
      FERRY_RETURN_IF_ERROR(AtNode(each->name(), AssignDevice(*each, std::nullopt)));
      nodes.push_back(std::move(each->placed));
    }
    return nodes;
  }

 private:
  struct Input {
    size_t node;
    uint32_t output;
    bool is_control;
  };

  struct Added {
    const v1::Node& node() const { return placed.node(); }
    const std::string& name() const { return node().name(); }

    v1::PlacedNode placed;
    std::vector<Input> inputs;  // Control inputs come last.
    enum { kUnseen, kOnPath, kSorted } state = kUnseen;
  };

  Added* AddedAt(size_t number) {
    return number < existing_.size() ? nullptr : &added_[number - existing_.size()];
  }
  const v1::PlacedNode& At(size_t number) {
    return number < existing_.size() ? existing_[number] : AddedAt(number)->placed;
  }

  absl::Status AddName(const Added& added) {
    FERRY_RETURN_IF_ERROR(CheckNodeName(added.name()));
    if (existing_.Find(added.name())) return Invalid("the session has a node of that name already");
    const bool is_new = numbers_.emplace(added.name(), existing_.size() + numbers_.size()).second;
    return is_new ? absl::OkStatus() : Invalid("the graph has two nodes of that name");
  }

  absl::Status ResolveInputs(Added& added) {
    for (const std::string& text : added.node().input()) {
      FERRY_ASSIGN_OR_RETURN(const InputName name, InputName::Parse(text));
      const auto found = numbers_.find(name.node);
      const std::optional<size_t> number = found != numbers_.end()
                                               ? found->second
                                               : std::optional<size_t>(existing_.Find(name.node));
      if (!number) return Invalid("its input ", Quoted(text), " names no node");
      added.inputs.push_back({*number, name.output, name.is_control});
    }
    std::stable_partition(added.inputs.begin(), added.inputs.end(),
                          [](const Input& input) { return !input.is_control; });
    return absl::OkStatus();
  }

  // A topological sort. It does not recurse, since a chain may be very long.
  absl::StatusOr<std::vector<Added*>> Sort() {
    std::vector<Added*> order;
    std::vector<std::pair<Added*, size_t>> path;  // With the next input to visit.
    for (Added& root : added_) {
      if (root.state == Added::kUnseen) path.emplace_back(&root, 0);
      while (!path.empty()) {
        auto& [current, next] = path.back();
        current->state = Added::kOnPath;
        if (next == current->inputs.size()) {
          current->state = Added::kSorted;
          order.push_back(current);
          path.pop_back();
          continue;
        }
        Added* input = AddedAt(current->inputs[next++].node);
        if (input == nullptr || input->state == Added::kSorted) continue;
        if (input->state == Added::kOnPath) return Cycle(path, input);
        path.emplace_back(input, 0);
      }
    }
    return order;
  }

  static absl::Status Cycle(const std::vector<std::pair<Added*, size_t>>& path, Added* start) {
    std::vector<std::string> names;
    for (const auto& [added, next] : path) {
      if (added == start || !names.empty()) names.push_back(Quoted(added->name()));
    }
    return AtNode(start->name(), Invalid("it is on a cycle: ", ListNames(names)));
  }

  absl::Status Place(Added& added) {
    const std::optional<Builtin> builtin = FindBuiltin(added.node().op());
    DTypes inputs;
    std::optional<Placement> near;
    for (const Input& input : added.inputs) {
      if (input.is_control) break;
      const v1::PlacedNode& source = At(input.node);
      if (input.output >= static_cast<uint32_t>(source.dtypes_size())) {
        return Invalid("its input ", Quoted(source.node().name()), " has no output ", input.output);
      }
      const auto dtype = ParseDType(source.dtypes(static_cast<int>(input.output)));
      inputs.push_back(dtype.ok() ? std::optional(*dtype) : std::nullopt);
      if (!near) near = chooser_.PlacementOf(source);
    }
    // A placeholder or constant that names no device goes wherever it is first used.
    const bool follows_its_user =
        added.node().device().empty() &&
        (builtin == Builtin::kPlaceholder || builtin == Builtin::kConstant);
    if (IsAssignment(builtin) && !inputs.empty()) {
      FERRY_RETURN_IF_ERROR(ColocateWithVariable(added, At(added.inputs[0].node)));
    } else if (!follows_its_user) {
      FERRY_RETURN_IF_ERROR(AssignDevice(added, near));
    }
    const std::optional<Placement> placement = chooser_.PlacementOf(added.placed);
    for (const Input& input : added.inputs) {
      Added* source = placement ? AddedAt(input.node) : nullptr;
      if (source != nullptr) FERRY_RETURN_IF_ERROR(AssignDevice(*source, placement));
    }
    return SetDTypes(added, inputs,
                     builtin ? SignatureOf(*builtin) : *placement->host->FindOp(added.node().op()));
  }

  absl::Status AssignDevice(Added& added, const std::optional<Placement>& near) {
    if (!added.placed.worker().empty()) return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(const Placement placement, chooser_.Choose(added.node(), near));
    added.placed.set_worker(placement.host->name());
    added.placed.set_device(placement.device_name());
    return absl::OkStatus();
  }

  absl::Status ColocateWithVariable(Added& added, const v1::PlacedNode& variable) {
    const std::string name = Quoted(variable.node().name());
    if (FindBuiltin(variable.node().op()) != Builtin::kVariable) {
      return Invalid("its first input, ", name, ", is not a variable");
    }
    const std::string where = variable.worker() + variable.device();
    const std::optional<Placement> home = chooser_.PlacementOf(variable);
    if (!home) return Invalid("its variable ", name, " is on ", where, ", which has left");
    FERRY_RETURN_IF_ERROR(AssignDevice(added, home));
    if (chooser_.PlacementOf(added.placed) == home) return absl::OkStatus();
    return Invalid("it must run where its variable ", name, " is, on ", where, ", and not on ",
                   Quoted(added.node().device()));
  }

  static absl::Status SetDTypes(Added& added, const DTypes& inputs,
                                const v1::OpSignature& signature) {
    const v1::Node& node = added.node();
    const std::optional<Builtin> builtin = FindBuiltin(node.op());
    if (node.has_value() && builtin != Builtin::kConstant) {
      return Invalid("only a constant has a value");
    }
    FERRY_ASSIGN_OR_RETURN(const BuiltinSettings settings,
                           builtin ? BuiltinSettings::Read(*builtin, node) : BuiltinSettings());
    FERRY_ASSIGN_OR_RETURN(const Attrs attrs, ReadAttrs(node.attr()));
    FERRY_ASSIGN_OR_RETURN(DTypes outputs, InferDTypes(signature, inputs, attrs));
    if (builtin == Builtin::kConstant) {
      FERRY_RETURN_IF_ERROR(CheckMayCrossGrpc(node.value()));
      outputs = {settings.dtype};
    }
    if (builtin == Builtin::kAdd || builtin == Builtin::kAssignAdd || builtin == Builtin::kCast) {
      for (const std::optional<DType>& dtype : inputs) {
        if (dtype) FERRY_RETURN_IF_ERROR(CheckArithmetic(*dtype));
      }
    }
    for (const std::optional<DType>& dtype : outputs) {
      added.placed.add_dtypes(std::string(dtype ? NameOf(*dtype) : ""));
    }
    return absl::OkStatus();
  }

  const PlacedGraph& existing_;
  DeviceChooser chooser_;
  std::vector<Added> added_;
  absl::flat_hash_map<std::string, size_t> numbers_;
};

}  // namespace

absl::StatusOr<std::vector<v1::PlacedNode>> PlaceNodes(const v1::Graph& added,
                                                       const PlacedGraph& existing,
                                                       const GraphRules::Hosts& hosts) {
  return Placer(added, existing, hosts).Run();
}

}  // namespace tensorferry
