// Points out the links that are unlike the others.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "perf/bench/report/report.h"

namespace tensorferry::bench {

// Marks the rows that are slow or on a fallback. All must have one workload and size. Links within
// a host are compared with each other, and so are links between hosts.
void MarkOutliers(std::span<Row> rows, double slow_below);

// A sentence for each marked link, after one for each worker or NIC whose links are all slow.
std::vector<std::string> DescribeOutliers(std::span<const Row> rows,
                                          const std::vector<Agent>& agents);

}  // namespace tensorferry::bench
