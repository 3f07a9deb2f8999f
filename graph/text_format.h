// Reads and writes graphs in protobuf's text format.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "proto/graph.pb.h"

namespace tensorferry {

absl::StatusOr<v1::Graph> ParseGraphText(std::string_view text);
std::string ToText(const v1::Graph& graph);

// Protobuf cannot read back a message whose text is not UTF-8.
absl::Status CheckUtf8(const v1::Node& node);

}  // namespace tensorferry
