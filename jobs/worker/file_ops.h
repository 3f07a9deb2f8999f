// The built-in sources and sink.
#pragma once

#include <optional>
#include <vector>

#include "devices/device_manager.h"
#include "jobs/worker/data_dirs.h"
#include "proto/graph.pb.h"
#include "tensorferry/op.h"

namespace tensorferry {

// In the metadata of a file that the sink wrote: how many elements it holds. The tensors of element
// 7 are named "7/NAME", or "7" if it is no group. Stored, so it cannot change.
inline constexpr char kElementCountKey[] = "tensorferry.elements";
// The structure of element 7, if it has one, is the bytes of the tensor "7.structure".
inline constexpr char kStructureSuffix[] = ".structure";

// The built-in sources' arguments.
struct Batching {
  static absl::StatusOr<Batching> From(const Attrs& args);

  std::optional<int64_t> rows;  // Unset: a task is one element.
  bool drop_last = false;
};

// What the built-in ops need of their worker.
struct FileOpEnv {
  const DataDirs& dirs;
  const Device& host;
  size_t allocation_limit;
};

std::vector<v1::OpSignature> FileOpSignatures();

absl::Status ReadTensorFile(const FileOpEnv& env, SourceContext& context);
absl::Status WriteSafetensors(const FileOpEnv& env, SinkContext& context);

// Fails if one task may not hold that much memory.
absl::Status CheckTaskMemory(uint64_t bytes, size_t allocation_limit);

}  // namespace tensorferry
