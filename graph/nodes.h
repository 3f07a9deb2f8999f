// Reading nodes: their names, inputs and attrs, and a constant's value (v1::Literal).
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

#include "proto/graph.pb.h"
#include "tensorferry/op.h"
#include "tensorferry/tensor.h"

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

absl::StatusOr<v1::Literal> MakeLiteral(const TensorView& value);

// Checks `literal`, and returns its dtype, shape and origin, without data.
absl::StatusOr<TensorView> DescribeLiteral(const v1::Literal& literal);

// Refuses a large literal, unless its bytes stay with a worker.
absl::Status CheckMayCrossGrpc(const v1::Literal& literal);

// Copies the value into host memory. `literal` must carry its own bytes.
absl::StatusOr<Tensor> ReadLiteral(const v1::Literal& literal);

}  // namespace tensorferry
