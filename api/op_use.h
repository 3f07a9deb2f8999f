// Turns a caller's source or sink, and its paths, into what the master stores.
#pragma once

#include <filesystem>
#include <string>

#include "graph/nodes.h"
#include "proto/jobs.pb.h"

namespace tensorferry {

inline v1::OpUse MakeOpUse(const std::string& op, const Attrs& args) {
  v1::OpUse use;
  use.set_op(op);
  WriteAttrs(args, *use.mutable_args());
  return use;
}

// A built-in op's relative path starts from the caller's working directory, not from a worker's.
inline std::string ResolveCallerPath(const std::string& path) {
  if (path.empty() || path[0] == '/') return path;
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::absolute(path, error);
  return error ? path : whole.string();
}

}  // namespace tensorferry
