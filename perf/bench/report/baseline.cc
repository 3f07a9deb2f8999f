
#include <filesystem>
#include <fstream>

#include "absl/strings/str_format.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "perf/bench/report/formats.h"

namespace tensorferry::bench {
namespace {

using nlohmann::json;

// A field that the baseline lacks matches anything, so one row can stand for every link.
bool IsSameMeasurement(const json& old, const nlohmann::ordered_json& now) {
  const auto fields = {"op",          "bytes",      "window",           "block_bytes",   "pattern",
                       "device",      "both_ways",  "background_bytes", "is_background", "source",
                       "destination", "source_nic", "destination_nic"};
  return std::ranges::all_of(fields, [&](const char* field) {
    return !old.contains(field) || old[field] == json(now[field]);
  });
}

double Figure(const json& old, const char* field) {
  return old.contains(field) && old[field].is_number() ? old[field].get<double>() : 0;
}

bool HasFigures(const json& old) {
  return Figure(old, "gib_per_s") + Figure(old, "messages_per_s") + Figure(old, "p50_us") > 0;
}

// Empty if the row is no worse than the old one.
std::string DescribeLoss(const json& old, const Row& row, double tolerance) {
  for (const auto& [field, now] :
       {std::pair("transport", row.result.transport), std::pair("gpu_path", row.result.gpu_path)}) {
    if (old.contains(field) && old[field].is_string() && IsSlowerPath(now, old[field]))
      return absl::StrCat("uses ", now, " rather than ", old[field].get<std::string>());
  }
  const auto change = [](double before, double now, const char* unit) {
    return absl::StrFormat("went from %s to %s %s", FormatFigure(before), FormatFigure(now), unit);
  };
  const double kept = 1 - tolerance;
  if (const double before = Figure(old, "p50_us");
      row.flow.work == Workload::kPingPong && before > 0 && row.result.p50_us * kept > before) {
    return change(before, row.result.p50_us, "us");
  }
  if (const double before = Figure(old, "gib_per_s"); row.gib_per_s() < kept * before)
    return change(before, row.gib_per_s(), "GiB/s");
  if (const double before = Figure(old, "messages_per_s"); row.messages_per_s() < kept * before)
    return change(before, row.messages_per_s(), "messages/s");
  return "";
}

}  // namespace

absl::StatusOr<Baseline> Baseline::Load(const std::string& path) {
  const std::string what = "the baseline " + Quoted(path);
  std::ifstream file(path);
  if (!file) return ErrnoError("cannot read " + what);
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored))
    return Invalid(what, " is a folder");
  json whole;
  try {
    whole = json::parse(file);
  } catch (const json::exception& error) {
    return Invalid(what, " is not what `bench --json` prints: ", error.what());
  }
  if (!whole.contains("results") || !whole["results"].is_array())
    return Invalid(what, " is not what `bench --json` prints: it has no list of results");
  for (const json& row : whole["results"]) {
    if (!row.contains("op") || !row.contains("bytes"))
      return Invalid(what, " has a result without op and bytes");
  }
  if (std::ranges::none_of(whole["results"], HasFigures)) return Invalid(what, " has no figures");
  return Baseline(path, whole["results"].get<std::vector<json>>());
}

absl::StatusOr<std::vector<std::string>> Baseline::Regressions(const Report& report,
                                                               double tolerance) const {
  std::vector<std::string> sentences;
  size_t compared = 0;
  size_t measured = 0;
  for (const Row& row : report.rows) {
    if (!row.ok()) continue;
    ++measured;
    const nlohmann::ordered_json now = ToJson(row, report);
    const auto old = std::ranges::find_if(
        rows_, [&](const json& each) { return IsSameMeasurement(each, now) && HasFigures(each); });
    if (old == rows_.end()) continue;
    ++compared;
    if (const std::string loss = DescribeLoss(*old, row, tolerance); !loss.empty()) {
      sentences.push_back(absl::StrCat(DescribeWorkload(row.flow), ": ",
                                       DescribeLink(row, report.agents), " ", loss));
    }
  }
  if (compared == 0 && measured > 0) {
    return Invalid("the baseline ", Quoted(path_),
                   " has none of these measurements; use the flags and workers that made it");
  }
  if (compared < measured)
    Log(LogLevel::kWarning, "the baseline lacks ", measured - compared, " of the measurements");
  return sentences;
}

}  // namespace tensorferry::bench
