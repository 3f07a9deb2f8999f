#pragma once

#include "absl/status/status.h"

namespace tensorferry {

// Call this before making any channel or server. gRPC aborts without descriptors, and hangs if one
// of its threads fails to start, so this checks for room first. It may be called again.
absl::Status StartGrpc();

}  // namespace tensorferry
