// What a benchmark found.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "perf/bench/protocol.h"
#include "perf/common/statistics.h"

namespace tensorferry::bench {

// One flow of one trial. Its figures mean nothing if it has an error.
struct Row {
  bool ok() const { return error.empty(); }
  double messages_per_s() const { return Median(result.messages_per_s); }
  double InGib(double messages) const {
    return messages * static_cast<double>(flow.bytes) / 0x1p30;
  }
  double gib_per_s() const { return InGib(messages_per_s()); }
  // From the slowest repeat to the fastest, as a share of the median.
  double spread() const {
    const auto [slowest, fastest] = std::ranges::minmax(result.messages_per_s);
    return (fastest - slowest) / messages_per_s();
  }

  Flow flow;
  std::string source_nic = {};  // If the plan chose them.
  std::string destination_nic = {};
  bool same_host = false;

  std::string error = {};
  EndpointResult result = {};
  std::optional<double> cpu_s_per_gib = {};  // Of both ends. Unset for empty messages.
  double receiver_extra_mib = 0;

  // Compared with similar links, by MarkOutliers.
  std::optional<double> share_of_typical = {};
  bool slow = false;
  bool on_fallback = false;
};

// The combined rate of one trial's flows.
struct Total {
  Workload work;
  uint64_t bytes;
  std::string nic;
  int flows;
  double gib_per_s;
  double messages_per_s;
};

// Returns nullopt unless several flows were measured.
std::optional<Total> TotalOf(std::span<const Row> rows);

struct Report {
  Plan plan;
  std::vector<Agent> agents;
  std::vector<Row> rows = {};
  std::vector<Total> totals = {};
  std::vector<std::string> findings = {};     // Slow links, and those on a fallback.
  std::vector<std::string> regressions = {};  // Compared with a Baseline.
};

// "job/3" for "/job:job/replica:0/task:3".
std::string ShortName(const Agent& agent);
// "a/0 -> a/1", with the NICs if the plan chose them.
std::string DescribeLink(const Row& row, const std::vector<Agent>& agents);
// "send 4 MiB".
std::string DescribeWorkload(const Flow& flow);
std::string DescribeDevice(const Placement& placement);
// The first reason given for each combination of transport and GPU path.
std::vector<std::string> FallbackReasons(const Report& report);
// Compares two transports, or two GPU paths, by name.
bool IsSlowerPath(const std::string& path, const std::string& than);

}  // namespace tensorferry::bench
