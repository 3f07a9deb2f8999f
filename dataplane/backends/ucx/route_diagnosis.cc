#include "dataplane/backends/ucx/route_diagnosis.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"

#include "base/text.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

// Nothing if there are no routes. A host may have one to each of its peers.
void ReportMultipath(const std::vector<MultipathRoute>& routes, const char* remedy,
                     std::vector<Finding>& findings) {
  if (routes.empty()) return;
  findings.push_back(
      {"Route",
       absl::StrCat(routes[0].destination, " is multipath, over ", ListNames(routes[0].interfaces),
                    routes.size() > 1 ? absl::StrCat(" (and ", routes.size() - 1, " more)") : ""),
       remedy});
}

void CheckRoceRoutes(const HostSurvey& host, UcxVersion version, std::vector<Finding>& findings) {
  if (version < UcxVersion{1, 19} || UcxVariable("IB_ROCE_REACHABILITY_MODE") == "all") return;
  std::vector<MultipathRoute> routes = host.multipath_routes;
  std::erase_if(routes, [&](const MultipathRoute& route) {
    return std::ranges::none_of(host.ports, [&](const RdmaPort& port) {
      return std::ranges::count(route.interfaces, port.interface) > 0;
    });
  });
  ReportMultipath(routes,
                  "UCX takes RoCE peers behind it for unreachable; set "
                  "UCX_IB_ROCE_REACHABILITY_MODE=all, or give each port a single-path route",
                  findings);
}

void CheckTcpRoutes(const HostSurvey& host, UcxVersion version, std::vector<Finding>& findings) {
  const char* backend = std::getenv("TENSORFERRY_BACKEND");
  if (backend == nullptr || std::string_view(backend) != "ucx-tcp") return;
  if (version >= UcxVersion{1, 20}) {
    ReportMultipath(host.multipath_routes,
                    "UCX's TCP takes peers behind it for unreachable; unset TENSORFERRY_BACKEND, "
                    "or add a single-path route",
                    findings);
  }
  if (host.addresses_on_loopback.empty()) return;
  findings.push_back({"Route", ListNames(host.addresses_on_loopback) + " on lo",
                      "UCX's TCP would take 127.0.0.1 instead; unset TENSORFERRY_BACKEND, or name "
                      "a real interface with --data-interface"});
}

}  // namespace

void DiagnoseUcxRoutes(const HostSurvey& host, UcxVersion version, std::vector<Finding>& findings) {
  CheckRoceRoutes(host, version, findings);
  CheckTcpRoutes(host, version, findings);
}

}  // namespace tensorferry
