// For the command, which reaches the control plane only through the shared library.
#pragma once

#include <string>

#include "absl/status/statusor.h"

#include "tensorferry/export.h"
#include "tensorferry/options.h"

namespace tensorferry::internal {

// The PEM certificate by which to check servers that have only this token. TLS settings are
// ignored.
TENSORFERRY_API absl::StatusOr<std::string> TokenAuthority(const Credentials& credentials);

}  // namespace tensorferry::internal
