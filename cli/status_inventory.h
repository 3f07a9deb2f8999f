// The part of `status` that says who holds what: versions, pools, leases and unreceived messages.
#pragma once

#include <string>

#include "cli/console.h"
#include "tensorferry/client.h"

namespace tensorferry {

Json InventoryToJson(const ClusterInfo& cluster);
// Each section begins with a newline. Empty ones are left out.
std::string InventoryToText(const ClusterInfo& cluster);

}  // namespace tensorferry
