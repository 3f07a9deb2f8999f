#include "worker/worker_addresses.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

#include "base/config/setting_parsers.h"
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

// Of an interface's addresses it takes the one that routes to the master, or else one of that
// family.
absl::StatusOr<NetworkInterface> FindInterface(const std::string& name_or_address,
                                               const NetworkInterface& route) {
  const std::string bare(absl::StripSuffix(absl::StripPrefix(name_or_address, "["), "]"));
  const std::string address =
      IsNumeric(bare) ? PlainHost(Resolve({bare, 0}).value_or(HostPort()).host) : "";
  std::set<std::string> names;
  std::vector<NetworkInterface> found;
  for (NetworkInterface& interface : ListInterfaces()) {
    names.insert(interface.label);
    if (interface.name == name_or_address || interface.label == name_or_address ||
        PlainHost(interface.address) == address) {
      found.push_back(std::move(interface));
    }
  }
  const auto rank = [&](const NetworkInterface& each) {
    const auto is_ipv6 = [](const std::string& host) { return absl::StrContains(host, ':'); };
    const bool link_local = absl::StrContains(each.address, '%');
    return std::tuple(each.address != route.address, link_local,
                      IsLoopback(each.address) != IsLoopback(route.address),
                      is_ipv6(each.address) != is_ipv6(route.address));
  };
  if (!found.empty()) return *std::ranges::min_element(found, {}, rank);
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
  return names[0] == route.name ? route : FindInterface(names[0], route);
}

absl::StatusOr<std::vector<NetworkInterface>> NamedInterfaces(const std::string& list,
                                                              const NetworkInterface& route,
                                                              const Trust& trust) {
  const absl::StatusOr<std::vector<std::string>> names = ParseTexts(list);
  if (!names.ok()) return WithContext("the data interfaces", names.status());
  std::vector<NetworkInterface> interfaces;
  for (const std::string& name : *names) {
    FERRY_ASSIGN_OR_RETURN(NetworkInterface found, FindInterface(name, route));
    FERRY_RETURN_IF_ERROR(
        trust.CheckMayListenOn(found.address, "the data interface " + found.name));
    if (std::ranges::count(interfaces, found.address, &NetworkInterface::address) == 0)
      interfaces.push_back(std::move(found));
  }
  if (interfaces.size() <= kMaxDataInterfaces) return interfaces;
  return Invalid("a worker can have at most ", kMaxDataInterfaces, " data interfaces");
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
  FERRY_ASSIGN_OR_RETURN(const HostPort numeric, Resolve(result.listen));
  FERRY_RETURN_IF_ERROR(
      trust.CheckMayListenOn(numeric.host, "listening on " + result.listen.ToString()));
  result.listen_host = numeric.host;
  if (options.data_interface.empty()) {
    FERRY_ASSIGN_OR_RETURN(result.data_interfaces.emplace_back(), DefaultInterface(route));
  } else {
    FERRY_ASSIGN_OR_RETURN(result.data_interfaces,
                           NamedInterfaces(options.data_interface, route, trust));
  }
  FERRY_ASSIGN_OR_RETURN(result.claims.emplace_back(), ClaimPort(result.listen, result.ports));
  if (result.metrics) {
    FERRY_ASSIGN_OR_RETURN(result.claims.emplace_back(), ClaimPort(*result.metrics, result.ports));
  }
  return result;
}

}  // namespace tensorferry
