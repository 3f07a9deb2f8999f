// What the user's UCX_* variables say about transports and devices. Every back end obeys them, so
// that a cluster's settings for MPI mean the same here.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace tensorferry {

// `name` is without "UCX_".
std::optional<std::string> UcxVariable(const std::string& name);
bool UcxVariableIsOff(const std::string& name);

// Whether UCX_TLS allows the transport that goes by these names.
bool UcxAllowsTransport(const std::vector<std::string>& names);

std::string UcxNetDevices();
// Those of `present` that this value of UCX_NET_DEVICES allows; nothing if it allows everything.
std::optional<std::vector<std::string>> UcxNetDevicesAmong(
    const std::vector<std::string>& present, const std::string& value = UcxNetDevices());
// Removes the network interfaces that UCX_NET_DEVICES rules out, unless that is all of them.
void KeepUcxInterfaces(std::vector<std::string>& names);
// An error if UCX_TLS leaves out all of `names`.
absl::Status CheckUcxAllows(const std::vector<std::string>& names, std::string_view shown);

}  // namespace tensorferry
