// The ports that a firewall leaves open for the workers of one host.
#pragma once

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

// If `address` has no port, gives it the lowest free one of `range`. The result is a lock that
// keeps this host's other workers off that port, so hold it until the port is bound.
absl::StatusOr<FileDescriptor> ClaimPort(HostPort& address, const PortRange& range,
                                         ReuseAddress reuse = ReuseAddress::kYes);

}  // namespace tensorferry
