// What the user's UCX_* variables say about transports and devices.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tensorferry {

// `name` is without "UCX_".
std::optional<std::string> UcxVariable(const std::string& name);
bool UcxVariableIsOff(const std::string& name);

// Whether UCX_TLS allows the transport that goes by these names.
bool UcxAllowsTransport(const std::vector<std::string>& names);

// Those of `present` that UCX_NET_DEVICES allows; nothing if it allows everything.
std::optional<std::vector<std::string>> UcxNetDevicesAmong(const std::vector<std::string>& present);

}  // namespace tensorferry
