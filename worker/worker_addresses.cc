#include "worker/worker_addresses.h"

#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "control/client/master_client.h"
#include "dataplane/transport/backend.h"

namespace tensorferry {
namespace {

absl::StatusOr<NetworkInterface> AwaitRoute(const std::string& host, const WaitLimit& wait_limit) {
  absl::StatusOr<NetworkInterface> route = RouteTo(host);
  if (!route.ok()) Log(LogLevel::kWarning, "waiting for the master: ", route.status().message());
  while (!route.ok() && wait_limit.Pause(std::chrono::seconds(1))) route = RouteTo(host);
  return route;
}

absl::StatusOr<NetworkInterface> FindInterface(const std::string& name_or_address) {
  std::set<std::string> names;
  for (NetworkInterface& interface : ListInterfaces()) {
    if (interface.name == name_or_address || interface.address == name_or_address) {
      return std::move(interface);
    }
    names.insert(interface.name);
  }
  return Error(absl::StatusCode::kNotFound, "the data interface ", Quoted(name_or_address),
               " is not up with an address; these are: ", absl::StrJoin(names, ", "));
}

// The interface on the route to the master, unless a back end's environment rules it out.
absl::StatusOr<NetworkInterface> DefaultInterface(const NetworkInterface& route) {
  if (IsLoopback(route.address)) return route;  // Every peer is on this host.
  std::vector<std::string> names = {route.name};
  for (const NetworkInterface& interface : ListInterfaces()) names.push_back(interface.name);
  for (const RegisteredBackend& backend : RegisteredBackends()) {
    if (backend.factory.filter_interfaces != nullptr) backend.factory.filter_interfaces(names);
  }
  return names[0] == route.name ? route : FindInterface(names[0]);
}

}  // namespace

std::string WorkerAddresses::Advertised(int bound_port) const {
  return HostPort{advertise.host, advertise.port == 0 ? bound_port : advertise.port}.ToString();
}

std::string WorkerAddresses::AdvertisedMetrics(int bound_port) const {
  const std::string& host = metrics.value().host;
  return HostPort{IsWildcard(host) ? advertise.host : host, bound_port}.ToString();
}

absl::StatusOr<WorkerAddresses> ChooseAddresses(const WorkerOptions& options, const Trust& trust,
                                                const WaitLimit& wait_limit) {
  WorkerAddresses result;
  FERRY_ASSIGN_OR_RETURN(result.master, MasterClient::ParseAddress(options.master));
  FERRY_ASSIGN_OR_RETURN(result.ports, PortRange::Parse(options.ports));
  if (!options.metrics.empty()) {
    FERRY_ASSIGN_OR_RETURN(result.metrics, HostPort::Parse(options.metrics, 0));
  }
  FERRY_ASSIGN_OR_RETURN(const NetworkInterface route, AwaitRoute(result.master.host, wait_limit));

  result.listen = {route.address, 0};
  if (!options.listen.empty()) {
    FERRY_ASSIGN_OR_RETURN(result.listen, HostPort::Parse(options.listen, 0, route.address));
  }
  result.advertise = {IsWildcard(result.listen.host) ? route.address : result.listen.host, 0};
  if (!options.advertise.empty()) {
    FERRY_ASSIGN_OR_RETURN(
        result.advertise, HostPort::Parse(absl::StrReplaceAll(options.advertise, {{"%port%", "0"}}),
                                          0, result.advertise.host));
  }
  FERRY_ASSIGN_OR_RETURN(result.data_interface, options.data_interface.empty()
                                                    ? DefaultInterface(route)
                                                    : FindInterface(options.data_interface));
  if (!options.data_interface.empty()) {
    FERRY_RETURN_IF_ERROR(trust.CheckMayListenOn(
        result.data_interface.address, "the data interface " + result.data_interface.name));
  }
  FERRY_ASSIGN_OR_RETURN(result.claims.emplace_back(), ClaimPort(result.listen, result.ports));
  if (result.metrics) {
    FERRY_ASSIGN_OR_RETURN(result.claims.emplace_back(), ClaimPort(*result.metrics, result.ports));
  }
  return result;
}

}  // namespace tensorferry
