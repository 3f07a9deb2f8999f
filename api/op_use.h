// A source or sink as a caller names it.
#pragma once

#include <filesystem>
#include <string>

#include "graph/nodes.h"
#include "proto/jobs.pb.h"

namespace tensorferry {

inline v1::OpUse UseOf(const std::string& op, const Attrs& args) {
  v1::OpUse use;
  use.set_op(op);
  WriteAttrs(args, *use.mutable_args());
  return use;
}

// A built-in op's path is meant from where the caller stands, not from where each worker does.
inline std::string FromHere(const std::string& path) {
  if (path.empty() || path[0] == '/') return path;
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::absolute(path, error);
  return error ? path : whole.string();
}

}  // namespace tensorferry
