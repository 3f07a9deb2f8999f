// The part of Client::Describe that says who holds what.
#pragma once

#include <vector>

#include "absl/status/statusor.h"

#include "proto/control.pb.h"
#include "tensorferry/client.h"

namespace tensorferry {

// `answers` are those of the cluster's workers, in order.
void AddInventory(const v1::DescribeClusterResponse& cluster,
                  const std::vector<absl::StatusOr<v1::DescribeWorkerResponse>>& answers,
                  ClusterInfo& info);

}  // namespace tensorferry
