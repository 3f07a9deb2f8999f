#pragma once

#include <string>
#include <vector>

namespace tensorferry {

// A route with several next hops (ECMP).
struct MultipathRoute {
  std::string destination;  // "10.70.0.0/16"
  std::vector<std::string> interfaces;
};

// Those of this thread's network namespace, in every table. /proc shows only their first hops.
std::vector<MultipathRoute> ListMultipathRoutes();

}  // namespace tensorferry
