#pragma once

#include <string>
#include <vector>

#include "base/net/network.h"

namespace tensorferry {

// How the dialling end opens one route.
struct RoutePlan {
  std::string from_host;          // Empty leaves it to the routing table.
  std::vector<HostPort> targets;  // Tried in turn until one works.
};

// Pairs this end's interfaces with the peer's, so that each has at least one route: those on one
// subnet first, and the rest in their order. Only interfaces that the user `named` bind their end.
std::vector<RoutePlan> PlanRoutes(const std::vector<NetworkInterface>& ours, bool named,
                                  const std::vector<HostPort>& theirs);

}  // namespace tensorferry
