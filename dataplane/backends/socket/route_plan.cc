#include "dataplane/backends/socket/route_plan.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "dataplane/backends/socket/protocol.h"

namespace tensorferry {
namespace {

bool AreOfOneFamily(const NetworkInterface& ours, const std::string& theirs) {
  return absl::StrContains(ours.address, ':') == absl::StrContains(theirs, ':');
}

// A link-local address needs the name of our interface, not the peer's.
HostPort SeenFrom(const NetworkInterface& ours, HostPort theirs) {
  if (absl::StrContains(theirs.host, '%'))
    theirs.host = absl::StrCat(PlainHost(theirs.host), "%", ours.name);
  return theirs;
}

}  // namespace

std::vector<RoutePlan> PlanRoutes(const std::vector<NetworkInterface>& ours, bool named,
                                  const std::vector<HostPort>& theirs) {
  std::vector<RoutePlan> plans;
  std::vector<size_t> our_routes(ours.size());
  std::vector<size_t> their_routes(theirs.size());
  // An interface with no route yet gets one, to the fitting interface that has fewest.
  for (size_t shared = 0; named && shared < kMaxRoutes; ++shared) {
    for (const auto fits : {IsOnSubnet, AreOfOneFamily}) {
      for (size_t i = 0; i < ours.size(); ++i) {
        for (size_t j = 0; j < theirs.size() && plans.size() < kMaxRoutes; ++j) {
          const auto [fewer, more] = std::minmax(our_routes[i], their_routes[j]);
          if (fewer > 0 || more > shared || !fits(ours[i], theirs[j].host)) continue;
          ++our_routes[i];
          ++their_routes[j];
          plans.push_back({ours[i].address, {SeenFrom(ours[i], theirs[j])}});
        }
      }
    }
  }
  if (!plans.empty()) return plans;
  for (const HostPort& target : theirs) plans.push_back({"", {SeenFrom(ours.front(), target)}});
  return plans;
}

}  // namespace tensorferry
