#pragma once

#include <string>

#include "absl/strings/str_cat.h"

#include "base/system.h"
#include "proto/graph.pb.h"
#include "tensorferry/graph.h"

namespace tensorferry {

struct Graph::Impl {
  v1::Graph graph;
  absl::Status status;
  // Ends each generated node name, so that two graphs' names never clash.
  const std::string tag = absl::StrCat(absl::Hex(RandomId() >> 24, absl::kZeroPad10));
};

}  // namespace tensorferry
