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

// Where a worker listens and what it tells others to dial. It is used only while the worker starts.
struct WorkerAddresses {
  // What peers and Prometheus should dial, given the port that each server has bound.
  std::string Advertised(int bound_port) const;
  std::string AdvertisedMetrics(int bound_port) const;

  HostPort master;
  HostPort listen;
  HostPort advertise;  // Port 0 stands for the bound port.
  std::optional<HostPort> metrics;
  std::string listen_host;  // That of `listen`, in numbers.
  std::vector<NetworkInterface> data_interfaces;
  PortRange ports;
  // These reserve the ports chosen from `ports` until they are bound.
  std::vector<FileDescriptor> claims;
};

// Fills in what `options` leaves open from the route to the master, rather than from the host's
// name, which often resolves to loopback. Waits for a master whose name does not resolve yet.
absl::StatusOr<WorkerAddresses> ChooseAddresses(const WorkerOptions& options, const Trust& trust,
                                                const WaitLimit& wait_limit);

}  // namespace tensorferry
