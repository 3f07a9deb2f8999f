// What the user's UCX_* variables say about transports and devices.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "tensorferry/path.h"

namespace tensorferry {

// `name` is without "UCX_".
std::optional<std::string> UcxVariable(const std::string& name);
bool UcxVariableIsOff(const std::string& name);

// An error if UCX_TLS leaves `transport` out.
absl::Status CheckUcxAllows(Transport transport);
bool UcxAllowsCuda();

// Those of `present` that UCX_NET_DEVICES allows; nothing if it allows everything.
std::optional<std::vector<std::string>> UcxNetDevicesAmong(const std::vector<std::string>& present);

}  // namespace tensorferry
