// The ports that a firewall leaves open for the workers of one host.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "base/net/network.h"

namespace tensorferry {

struct PortRange {
  // "7500-7599" or "7500:7599". Empty text stands for any port.
  static absl::StatusOr<PortRange> Parse(std::string_view text);

  bool any() const { return first == 0; }

  int first = 0;
  int last = 0;
};

// Gives an `address` that has no port the lowest free one of `range`. While the result lives, no
// other worker on this host takes that port, so keep it until the port is bound.
absl::StatusOr<FileDescriptor> ClaimPort(HostPort& address, const PortRange& range,
                                         ReuseAddress reuse = ReuseAddress::kYes);

}  // namespace tensorferry
