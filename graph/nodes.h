// Reading nodes: their names, inputs and attrs.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

#include "proto/graph.pb.h"
#include "tensorferry/op.h"

namespace tensorferry {

// "NAME", "NAME:OUTPUT" or "^NAME". It points into the text.
struct InputName {
  static absl::StatusOr<InputName> Parse(absl::string_view text);

  absl::string_view node;
  uint32_t output = 0;
  bool only_waits = false;
};

absl::Status CheckNodeName(const std::string& name);

// `the node "x": ...`.
absl::Status AtNode(const std::string& name, const absl::Status& status);

using AttrList = google::protobuf::RepeatedPtrField<v1::Attr>;
absl::StatusOr<Attrs> ReadAttrs(const AttrList& list);
void WriteAttrs(const Attrs& attrs, AttrList& list);

}  // namespace tensorferry
