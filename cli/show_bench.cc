#include <set>

#include "base/log.h"
#include "cli/commands.h"
#include "perf/bench_peer.h"
#include "perf/report.h"

namespace tensorferry {

absl::Status ShowBench(const BenchPlan& plan, Console& console) {
  auto rows = nlohmann::ordered_json::array();
  std::set<std::string> fallbacks;
  std::set<std::string> gpu_paths;
  console.Say(TableHeading());
  absl::Status status = RunBench(plan, console.interrupt(), [&](const BenchRow& row) {
    console.Say(TableLine(row));
    rows.push_back(ToJson(row));
    if (!row.result.fallback_reason.empty()) fallbacks.insert(row.result.fallback_reason);
    if (plan.gpu && row.result.error.empty()) gpu_paths.insert(row.result.gpu_path);
    if (console.json() && !row.result.error.empty()) Log(LogLevel::kError, row.result.error);
  });
  for (const std::string& path : gpu_paths) console.Say("The path of GPU memory: " + path);
  for (const std::string& reason : fallbacks) console.Say("Nothing faster was used. " + reason);
  if (console.json()) console.Report("", {{"results", rows}});
  return status;
}

absl::Status ServeBenchPeer(const std::string& role, const std::string& bench, Console& console) {
  const BenchResult result = RunBenchPeer(nlohmann::json::parse(bench).get<BenchCase>(),
                                          role == "source", console.interrupt());
  console.Say(nlohmann::json(result).dump());
  return absl::OkStatus();
}

}  // namespace tensorferry
