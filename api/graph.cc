#include "tensorferry/graph.h"

#include <climits>

#include "api/graph_impl.h"
#include "base/status.h"
#include "graph/dot.h"
#include "graph/nodes.h"
#include "graph/text_format.h"

namespace tensorferry {
namespace {

Attrs TypeAndShape(DType dtype, const std::optional<Dims>& shape) {
  Attrs attrs = {{"dtype", std::string(NameOf(dtype))}};
  if (shape) attrs["shape"] = std::vector(shape->begin(), shape->end());
  return attrs;
}

absl::Status CheckSelfContained(const v1::Graph& graph) {
  for (const v1::Node& node : graph.node()) {
    if (!node.value().has_held()) continue;
    return AtNode(node.name(), Invalid("only workers set `held`; give data, reals or integers"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Graph> Graph::FromText(std::string_view text) {
  Graph graph;
  FERRY_ASSIGN_OR_RETURN(graph.impl_->graph, ParseGraphText(text));
  FERRY_RETURN_IF_ERROR(CheckSelfContained(graph.impl_->graph));
  return graph;
}

absl::StatusOr<Graph> Graph::FromBytes(std::string_view bytes) {
  Graph graph;
  v1::Graph& parsed = graph.impl_->graph;
  // Random bytes often parse as a message of unknown fields, so a graph must have a node.
  if (bytes.size() <= INT_MAX &&
      parsed.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) &&
      (bytes.empty() || parsed.node_size() > 0)) {
    FERRY_RETURN_IF_ERROR(CheckSelfContained(parsed));
    return graph;
  }
  return Invalid("the bytes are not a graph in binary form; it may be cut short, or be text");
}

Graph::Graph() : impl_(std::make_unique<Impl>()) {}
Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

std::string Graph::Node(std::string_view op, const std::vector<std::string>& inputs,
                        const Attrs& attrs, const NodeOptions& options) {
  v1::Node& node = *impl_->graph.add_node();
  node.set_op(std::string(op));
  node.set_name(options.name);
  if (options.name.empty()) {
    std::string stem = node.op();
    std::erase_if(stem, [](char c) { return c == ':' || c == '^'; });
    node.set_name(absl::StrCat(stem, "_", impl_->graph.node_size(), "_", impl_->tag));
  }
  node.set_device(options.device);
  node.mutable_input()->Add(inputs.begin(), inputs.end());
  for (const std::string& earlier : options.after) node.add_input("^" + earlier);
  WriteAttrs(attrs, *node.mutable_attr());
  impl_->status.Update(CheckUtf8(node));
  return node.name();
}

std::string Graph::Placeholder(DType dtype, const std::optional<Dims>& shape,
                               const NodeOptions& options) {
  return Node("placeholder", {}, TypeAndShape(dtype, shape), options);
}

std::string Graph::Constant(const TensorView& value, const NodeOptions& options) {
  std::string name = Node("constant", {}, {}, options);
  absl::StatusOr<v1::Literal> literal = MakeLiteral(value);
  impl_->status.Update(AtNode(name, literal.status()));
  if (literal.ok()) *impl_->graph.mutable_node()->rbegin()->mutable_value() = *std::move(literal);
  return name;
}

std::string Graph::Variable(DType dtype, const Dims& shape, const NodeOptions& options,
                            std::string_view container) {
  Attrs attrs = TypeAndShape(dtype, shape);
  if (!container.empty()) attrs["container"] = std::string(container);
  return Node("variable", {}, attrs, options);
}

std::string Graph::Assign(const std::string& variable, const std::string& value,
                          const NodeOptions& options) {
  return Node("assign", {variable, value}, {}, options);
}

std::string Graph::AssignAdd(const std::string& variable, const std::string& value,
                             const NodeOptions& options) {
  return Node("assign_add", {variable, value}, {}, options);
}

std::string Graph::Identity(const std::string& input, const NodeOptions& options) {
  return Node("identity", {input}, {}, options);
}

std::string Graph::Slice(const std::string& input, int dim, int64_t start, int64_t stop,
                         const NodeOptions& options) {
  return Node("slice", {input}, {{"dim", int64_t{dim}}, {"start", start}, {"stop", stop}}, options);
}

std::string Graph::Concat(const std::vector<std::string>& inputs, int dim,
                          const NodeOptions& options) {
  return Node("concat", inputs, {{"dim", int64_t{dim}}}, options);
}

std::string Graph::Add(const std::string& a, const std::string& b, const NodeOptions& options) {
  return Node("add", {a, b}, {}, options);
}

std::string Graph::Cast(const std::string& input, DType dtype, const NodeOptions& options) {
  return Node("cast", {input}, TypeAndShape(dtype, std::nullopt), options);
}

const absl::Status& Graph::status() const { return impl_->status; }

std::string Graph::ToText() const { return tensorferry::ToText(impl_->graph); }

std::string Graph::ToBytes() const { return impl_->graph.SerializeAsString(); }

std::string Graph::ToDot() const { return tensorferry::ToDot(impl_->graph); }

}  // namespace tensorferry
