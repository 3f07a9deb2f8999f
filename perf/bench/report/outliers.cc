#include "perf/bench/report/outliers.h"

#include <map>

#include "absl/strings/str_format.h"

namespace tensorferry::bench {
namespace {

using Port = std::pair<int, std::string>;  // An agent, and its NIC if the plan chose one.

bool IsComparable(const Row& row) { return row.ok() && !row.flow.is_background; }

// The median of each source's median. One bad host among four spoils half of the links, so a plain
// median could be a slow one.
double TypicalRate(const std::vector<Row*>& rows) {
  std::map<Port, std::vector<double>> by_source;
  for (const Row* row : rows)
    by_source[{row->flow.source, row->source_nic}].push_back(row->messages_per_s());
  std::vector<double> medians;
  medians.reserve(by_source.size());
  for (const auto& [source, rates] : by_source) medians.push_back(Median(rates));
  return Median(medians);
}

void MarkAmong(const std::vector<Row*>& rows, double slow_below) {
  if (rows.size() < 2) return;
  const double typical = TypicalRate(rows);
  std::string transport = rows[0]->result.transport;
  std::string gpu_path = rows[0]->result.gpu_path;
  for (const Row* row : rows) {
    if (IsSlowerPath(transport, row->result.transport)) transport = row->result.transport;
    if (IsSlowerPath(gpu_path, row->result.gpu_path)) gpu_path = row->result.gpu_path;
  }
  for (Row* row : rows) {
    row->share_of_typical = row->messages_per_s() / typical;
    row->slow = row->share_of_typical < slow_below;
    row->on_fallback = IsSlowerPath(row->result.transport, transport) ||
                       IsSlowerPath(row->result.gpu_path, gpu_path);
  }
}

std::vector<std::string> DescribeSlowPorts(std::span<const Row> rows,
                                           const std::vector<Agent>& agents) {
  struct LinkCounts {
    bool all_slow() const { return links >= 2 && slow == links; }
    int links = 0;
    int slow = 0;
  };
  std::map<Port, std::array<LinkCounts, 2>> tallies;  // Outgoing and incoming.
  for (const Row& row : rows) {
    if (!IsComparable(row)) continue;
    for (LinkCounts* tally : {&tallies[{row.flow.source, row.source_nic}][0],
                              &tallies[{row.flow.destination, row.destination_nic}][1]}) {
      ++tally->links;
      tally->slow += row.slow ? 1 : 0;
    }
  }
  std::vector<std::string> sentences;
  for (const auto& [port, both] : tallies) {
    const auto& [from, to] = both;
    if (!from.all_slow() && !to.all_slow()) continue;
    const Agent& agent = agents[port.first];
    sentences.push_back(absl::StrFormat(
        "%s: every link %s %s%s on %s is slow", DescribeWorkload(rows[0].flow),
        !to.all_slow()    ? "from"
        : from.all_slow() ? "from and to"
                          : "to",
        ShortName(agent), port.second.empty() ? "" : " " + port.second, agent.host_info.host));
  }
  return sentences;
}

}  // namespace

void MarkOutliers(std::span<Row> rows, double slow_below) {
  for (const bool same_host : {false, true}) {
    std::vector<Row*> alike;
    for (Row& row : rows) {
      if (IsComparable(row) && row.same_host == same_host) alike.push_back(&row);
    }
    MarkAmong(alike, slow_below);
  }
}

std::vector<std::string> DescribeOutliers(std::span<const Row> rows,
                                          const std::vector<Agent>& agents) {
  std::vector<std::string> sentences = DescribeSlowPorts(rows, agents);
  for (const Row& row : rows) {
    const std::string link = DescribeWorkload(row.flow) + ": " + DescribeLink(row, agents);
    if (row.slow) {
      sentences.push_back(absl::StrFormat("%s is slow: %.2f of a typical link", link,
                                          row.share_of_typical.value_or(0)));
    }
    if (row.on_fallback) {
      sentences.push_back(absl::StrFormat("%s is on a fallback, %s: %s", link, row.result.transport,
                                          row.result.fallback_reason));
    }
  }
  return sentences;
}

}  // namespace tensorferry::bench
