#include "graph/text_format.h"

#include <algorithm>

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include "base/status.h"
#include "base/text.h"
#include "graph/nodes.h"

namespace tensorferry {
namespace {

class FirstError : public google::protobuf::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int column, absl::string_view message) override {
#else
  void AddError(int line, int column, const std::string& message) override {
#endif
    status.Update(Invalid("the graph's text, at line ", line + 1, ", column ", column + 1, ": ",
                          Printable(Std(message))));
  }

  absl::Status status;
};

}  // namespace

absl::StatusOr<v1::Graph> ParseGraphText(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return Invalid("the graph's text is UTF-16; save it as UTF-8");
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::string lines(text);
  // Protobuf ends a comment only at \n, so it would misread a file whose lines end in \r.
  if (lines.find('\n') == std::string::npos) std::replace(lines.begin(), lines.end(), '\r', '\n');
  FirstError errors;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&errors);
  v1::Graph graph;
  if (!parser.ParseFromString(lines, &graph)) {
    return errors.status.ok() ? Invalid("the graph's text is too long") : errors.status;
  }
  for (const v1::Node& node : graph.node()) FERRY_RETURN_IF_ERROR(CheckUtf8(node));
  return graph;
}

std::string ToText(const v1::Graph& graph) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  printer.SetUseShortRepeatedPrimitives(true);
  std::string text;
  return printer.PrintToString(graph, &text) ? text : "";
}

absl::Status CheckUtf8(const v1::Node& node) {
  bool valid = IsUtf8(node.name()) && IsUtf8(node.op()) && IsUtf8(node.device()) &&
               IsUtf8(node.value().dtype()) &&
               std::all_of(node.input().begin(), node.input().end(), IsUtf8);
  for (const v1::Attr& attr : node.attr()) valid &= IsUtf8(attr.name()) && IsUtf8(attr.text());
  return valid ? absl::OkStatus() : AtNode(node.name(), Invalid("it has text that is not UTF-8"));
}

}  // namespace tensorferry
