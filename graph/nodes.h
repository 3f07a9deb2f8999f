// Reading nodes: their names, inputs and attrs.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

#include "proto/graph.pb.h"
#include "tensorferry/op.h"

namespace tensorferry {

// A node's input: "NAME", "NAME:OUTPUT", or "^NAME" for a control input, which carries no tensor.
struct InputName {
  static absl::StatusOr<InputName> Parse(absl::string_view text);

  absl::string_view node;  // Points into the parsed text.
  uint32_t output = 0;
  bool is_control = false;
};

absl::Status CheckNodeName(const std::string& name);

// Puts `the node "x": ` before an error's message.
absl::Status AtNode(const std::string& name, const absl::Status& status);

using AttrList = google::protobuf::RepeatedPtrField<v1::Attr>;
absl::StatusOr<Attrs> ReadAttrs(const AttrList& list);
void WriteAttrs(const Attrs& attrs, AttrList& list);

}  // namespace tensorferry
