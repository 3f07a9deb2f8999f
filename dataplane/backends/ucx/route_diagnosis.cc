#include "dataplane/backends/ucx/route_diagnosis.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"

#include "base/text.h"

namespace tensorferry {

void DiagnoseUcxRoutes(const HostSurvey& host, UcxVersion version, std::vector<Finding>& findings) {
  const char* backend = std::getenv("TENSORFERRY_BACKEND");
  if (backend == nullptr || std::string_view(backend) != "ucx-tcp") return;
  // A host may have a route to each of its peers.
  if (const auto& routes = host.multipath_routes; version >= UcxVersion{1, 20} && !routes.empty()) {
    findings.push_back(
        {"Route",
         absl::StrCat(routes[0].destination, " is multipath, over ",
                      ListNames(routes[0].interfaces),
                      routes.size() > 1 ? absl::StrCat(" (and ", routes.size() - 1, " more)") : ""),
         "UCX's TCP takes peers behind it for unreachable; unset TENSORFERRY_BACKEND, or add a "
         "single-path route"});
  }
  if (host.addresses_on_loopback.empty()) return;
  findings.push_back({"Route", ListNames(host.addresses_on_loopback) + " on lo",
                      "UCX's TCP would take 127.0.0.1 instead; unset TENSORFERRY_BACKEND, or name "
                      "a real interface with --data-interface"});
}

}  // namespace tensorferry
