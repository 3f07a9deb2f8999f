#include "graph/dot.h"

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

#include "base/text.h"
#include "graph/nodes.h"

namespace tensorferry {
namespace {

// Graphviz reads escapes and HTML entities in labels.
std::string Label(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) {
    if (line.empty()) continue;
    absl::StrAppend(
        &text, text.empty() ? "" : "\\n",
        absl::StrReplaceAll(Printable(line), {{"\\", "\\\\"}, {"\"", "\\\""}, {"&", "&amp;"}}));
  }
  return absl::StrCat("label=\"", text, "\"");
}

// Nodes are numbered, so that names appear only in labels.
class Drawing {
 public:
  int Node(const std::vector<std::string>& lines, const char* shape) {
    absl::StrAppend(&nodes_, "  n", count_, " [", Label(lines), ", shape=", shape, "];\n");
    return count_++;
  }
  void Edge(int from, int to, const std::string& style) {
    absl::StrAppend(&edges_, "  n", from, " -> n", to, style.empty() ? "" : " [" + style + "]",
                    ";\n");
  }
  void BeginBox(const std::string& title) {
    absl::StrAppend(&nodes_, "subgraph cluster_", count_, " {\n  ", Label({title}), ";\n");
  }
  void EndBox() { nodes_ += "}\n"; }
  std::string Finish() const { return absl::StrCat("digraph {\n", nodes_, edges_, "}\n"); }

 private:
  std::string nodes_;
  std::string edges_;
  int count_ = 0;
};

using SendsByKey = absl::flat_hash_map<std::string, int>;

void DrawPart(const v1::Part& part, Drawing& drawing, SendsByKey& sends,
              std::vector<std::pair<std::string, int>>& receives) {
  drawing.BeginBox(part.worker());
  std::vector<int> drawn;
  std::vector<int> producers;
  for (const v1::PartNode& node : part.nodes()) {
    const int number = node.has_op()
                           ? drawing.Node({node.op().name(), node.op().op(), node.device()}, "box")
                           : drawing.Node({node.has_send() ? "send" : "receive"}, "ellipse");
    if (node.has_send()) sends[node.send().key()] = number;
    if (node.has_receive()) receives.emplace_back(node.receive().key(), number);
    for (uint32_t input : node.inputs()) drawing.Edge(producers.at(input), number, "");
    for (uint32_t earlier : node.after()) drawing.Edge(drawn.at(earlier), number, "style=dotted");
    drawn.push_back(number);
    producers.insert(producers.end(), node.output_count(), number);
  }
  drawing.EndBox();
}

}  // namespace

std::string ToDot(const v1::Graph& graph) {
  Drawing drawing;
  absl::flat_hash_map<std::string, int> numbers;
  for (const v1::Node& node : graph.node()) {
    numbers.emplace(node.name(), drawing.Node({node.name(), node.op(), node.device()}, "box"));
  }
  for (int i = 0; i < graph.node_size(); ++i) {
    for (const std::string& text : graph.node(i).input()) {
      const InputName input = InputName::Parse(text).value_or(InputName{text});
      const auto [source, is_elsewhere] = numbers.try_emplace(input.node);
      if (is_elsewhere) source->second = drawing.Node({source->first}, "plaintext");
      const std::string output = input.output == 0 ? "" : Label({absl::StrCat(input.output)});
      drawing.Edge(source->second, i, input.is_control ? "style=dotted" : output);
    }
  }
  return drawing.Finish();
}

std::string ToDot(const v1::StepPlan& plan) {
  Drawing drawing;
  SendsByKey sends;
  std::vector<std::pair<std::string, int>> receives;
  for (const v1::StepPlan::Feed& feed : plan.feeds()) {
    const int number = drawing.Node({feed.tensor(), "feed"}, "invhouse");
    for (const v1::Edge& edge : feed.edges()) sends[edge.key()] = number;
  }
  for (const v1::Part& part : plan.parts()) DrawPart(part, drawing, sends, receives);
  for (const v1::StepPlan::Fetch& fetch : plan.fetches()) {
    receives.emplace_back(fetch.edge().key(), drawing.Node({fetch.tensor(), "fetch"}, "house"));
  }
  for (const auto& [key, number] : receives) drawing.Edge(sends[key], number, "style=dashed");
  return drawing.Finish();
}

}  // namespace tensorferry
