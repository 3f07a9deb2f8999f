#include "perf/bench/report/report.h"

#include "absl/strings/str_cat.h"

#include "base/device_name.h"
#include "base/text.h"

namespace tensorferry::bench {

// A repeat lasts until its last flow has ended. Adding the flows' own rates would overstate the
// total, because a late flow has the link to itself for a while.
std::optional<Total> TotalOf(std::span<const Row> rows) {
  int flows = 0;
  std::vector<double> messages;
  std::vector<double> longest;
  for (const Row& row : rows) {
    if (!row.ok() || row.flow.is_background) continue;
    ++flows;
    const std::vector<double>& seconds = row.result.seconds;
    messages.resize(seconds.size());
    longest.resize(seconds.size());
    for (size_t i = 0; i < seconds.size(); ++i) {
      messages[i] += row.result.messages_per_s.at(i) * seconds[i];
      longest[i] = std::max(longest[i], seconds[i]);
    }
  }
  if (flows < 2 || messages.empty()) return std::nullopt;
  std::ranges::transform(messages, longest, messages.begin(), std::divides());
  const Row& first = rows.front();
  const double rate = Median(messages);
  return Total{first.flow.work, first.flow.bytes, first.source_nic, flows, first.InGib(rate), rate};
}

std::string ShortName(const Agent& agent) {
  const absl::StatusOr<WorkerName> name = WorkerName::Parse(agent.name);
  if (!name.ok()) return agent.name;
  return absl::StrCat(name->job, name->replica == 0 ? "" : absl::StrCat("/", name->replica), "/",
                      name->task);
}

std::string DescribeLink(const Row& row, const std::vector<Agent>& agents) {
  const auto end = [&](int agent, const std::string& nic) {
    return ShortName(agents[agent]) + (nic.empty() ? "" : " " + nic);
  };
  return end(row.flow.source, row.source_nic) + " -> " +
         end(row.flow.destination, row.destination_nic);
}

std::string DescribeWorkload(const Flow& flow) {
  return absl::StrCat(flow.is_background ? "background" : NameOf(flow.work), " ",
                      FormatByteSize(flow.bytes));
}

std::string DescribeDevice(const Placement& placement) {
  if (!placement.on_gpu) return "cpu";
  return placement.gpu ? absl::StrCat("cuda:", *placement.gpu) : "cuda";
}

std::vector<std::string> FallbackReasons(const Report& report) {
  std::set<std::pair<std::string, std::string>> paths;
  std::vector<std::string> reasons;
  for (const Row& row : report.rows) {
    const EndpointResult& result = row.result;
    if (!result.fallback_reason.empty() && paths.emplace(result.transport, result.gpu_path).second)
      reasons.push_back(result.fallback_reason);
  }
  return reasons;
}

bool IsSlowerPath(const std::string& path, const std::string& than) {
  static constexpr std::array<std::string_view, 6> kFastestFirst = {
      "shm", "rdma", "tcp", "cuda_ipc", "gpudirect", "staged"};
  const auto* place = std::ranges::find(kFastestFirst, path);
  return place != kFastestFirst.end() && place > std::ranges::find(kFastestFirst, than);
}

}  // namespace tensorferry::bench
