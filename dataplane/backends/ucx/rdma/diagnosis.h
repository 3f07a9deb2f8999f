// What stands between this host and RDMA or GPUDirect.
#pragma once

#include <string>
#include <vector>

#include "dataplane/hardware/host_survey.h"
#include "devices/gpu.h"

namespace tensorferry {

// Empty if nothing that can be seen without trying stands in its way.
std::string WhyNoGpuDirect(const Gpu& gpu);

void DiagnoseRdma(const HostSurvey& host, std::vector<Finding>& findings);

}  // namespace tensorferry
