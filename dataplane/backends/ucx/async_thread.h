#pragma once

#include <memory>

#include "absl/status/statusor.h"

namespace tensorferry {

// Keeps UCX's one background thread running for as long as the result lives. UCX would otherwise
// start it whenever it needs it, and aborts if it cannot.
absl::StatusOr<std::shared_ptr<void>> HoldUcxThread();

}  // namespace tensorferry
