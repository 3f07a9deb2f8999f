#pragma once

#include <optional>

#include "dataplane/hardware/rdma_ports.h"

namespace tensorferry {

// In bytes. Sysfs lacks it, so it is unset where rdma-core is missing or cannot open the device.
std::optional<int> ActiveMtu(const RdmaPort& port);

}  // namespace tensorferry
