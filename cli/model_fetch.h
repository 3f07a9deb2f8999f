// Fetches every tensor of a publication into host memory, for `tensorferry fetch`.
#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "tensorferry/tensorferry.h"

namespace tensorferry {

struct ModelFetch {
  std::string name;
  std::optional<int64_t> version;
  bool serve = false;
  bool show_progress = false;
  std::stop_token interrupt;
};

using OwnedTensors = std::vector<std::pair<std::string, Tensor>>;

// Memory for that version's tensors. None if they do not fit, which FetchWhole then reports.
OwnedTensors AllocateZeros(const VersionInfo& info);
TensorGroup ViewsOf(const OwnedTensors& tensors);

absl::StatusOr<Fetched> FetchWhole(Session& session, const ModelFetch& fetch);

// Moves only the blocks that differ from `tensors`, which become the result's.
absl::StatusOr<Fetched> FetchInto(Session& session, const ModelFetch& fetch,
                                  const OwnedTensors& tensors);

// Puts what it has of earlier versions into that version's tensors. Returns whether it had any.
using EarlierReader =
    absl::FunctionRef<absl::StatusOr<bool>(const VersionInfo& info, const TensorGroup& out)>;

// Has FetchWhole's result, but moves only the blocks that differ from what `read_earlier` gives.
absl::StatusOr<Fetched> FetchChanges(Session& session, const ModelFetch& fetch,
                                     EarlierReader read_earlier);

}  // namespace tensorferry
