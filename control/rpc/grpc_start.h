#pragma once

#include "absl/status/status.h"

namespace tensorferry {

// Comes before any channel or server. gRPC aborts without descriptors, and hangs if one of its
// threads did not start, so this checks that there is room first. Repeatable, also after a failure.
absl::Status StartGrpc();

}  // namespace tensorferry
