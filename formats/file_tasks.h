#pragma once

#include <vector>

#include "absl/status/statusor.h"

#include "tensorferry/op.h"

namespace tensorferry {

// For the built-in sources: a task that names a folder on this host becomes one for each tensor
// file in it, in order of name.
absl::StatusOr<std::vector<Task>> WithFoldersListed(const std::vector<Task>& tasks);

}  // namespace tensorferry
