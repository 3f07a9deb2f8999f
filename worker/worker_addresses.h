#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "base/net/network.h"
#include "base/net/port_range.h"
#include "control/security/trust.h"
#include "tensorferry/worker.h"

namespace tensorferry {

struct WorkerAddresses {
  // What peers should dial, once the server has its port.
  std::string Advertised(int bound_port) const;
  // Likewise what Prometheus should.
  std::string AdvertisedMetrics(int bound_port) const;

  HostPort master;
  HostPort listen;
  HostPort advertise;  // Port 0 stands for the bound port.
  std::optional<HostPort> metrics;
  NetworkInterface data_interface;
  PortRange ports;
  std::vector<FileDescriptor> claims;  // On the ports taken from those, until they are bound.
};

// Fills in what `options` leaves open from the route to the master, rather than from the host's
// name, which often resolves to loopback. Waits for a master whose name does not resolve yet.
absl::StatusOr<WorkerAddresses> ChooseAddresses(const WorkerOptions& options, const Trust& trust,
                                                const WaitLimit& wait_limit);

}  // namespace tensorferry
