// Points out the links that are unlike the others.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "perf/bench/row.h"

namespace tensorferry::bench {

// The rows are of one work and size. A link is compared with those that, like it, stay on a host
// or leave it.
void MarkLinks(std::span<Row> rows, double slow_below);

// A sentence for each marked link, after one for each worker or NIC that all its links accuse.
std::vector<std::string> DescribeMarks(std::span<const Row> rows, const std::vector<Agent>& agents);

}  // namespace tensorferry::bench
