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
// 7 are named "7/NAME", or "7" if it is a lone one. Stored, so it cannot change.
inline constexpr char kElementCountKey[] = "tensorferry.elements";

// The sources' arguments.
struct Batching {
  static absl::StatusOr<Batching> From(const Attrs& args);

  std::optional<int64_t> rows;  // Unset: a task is one element.
  bool drop_last = false;
};

struct FileWorkplace {
  const DataDirs& dirs;
  const Device& host;
  size_t allocation_limit;
};

std::vector<v1::OpSignature> FileOpSignatures();

absl::Status ReadTensorFile(const FileWorkplace& workplace, SourceContext& context);
absl::Status WriteSafetensors(const FileWorkplace& workplace, SinkContext& context);

// Whether a worker may hold that much for one task.
absl::Status CheckHolding(const FileWorkplace& workplace, uint64_t bytes);

}  // namespace tensorferry
