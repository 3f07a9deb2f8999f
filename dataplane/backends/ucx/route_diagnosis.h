// Ways of routing that the kernel follows and UCX does not. They affect RoCE and UCX's TCP.
#pragma once

#include <vector>

#include "dataplane/backends/ucx/context.h"
#include "dataplane/hardware/host_survey.h"

namespace tensorferry {

void DiagnoseUcxRoutes(const HostSurvey& host, UcxVersion version, std::vector<Finding>& findings);

}  // namespace tensorferry
