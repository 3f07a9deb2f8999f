// What a worker holds for others, for Client::Describe: offers, pools, leases and messages.
#pragma once

#include <span>

#include "proto/control.pb.h"
#include "runtime/session/session_manager.h"

namespace tensorferry {

void ReportInventory(std::span<const WorkerSession* const> sessions,
                     v1::DescribeWorkerResponse& response) REQUIRES_ENGINE;

}  // namespace tensorferry
