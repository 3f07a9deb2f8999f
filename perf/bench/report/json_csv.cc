// A report as JSON and CSV.

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

#include "perf/bench/report/formats.h"

namespace tensorferry::bench {
namespace {

using Json = nlohmann::ordered_json;

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json FiguresOf(const Row& row) {
  const EndpointResult& result = row.result;
  const auto [slowest, fastest] = std::ranges::minmax(result.messages_per_s);
  return {{"transport", result.transport},
          {"interface", result.interface},
          {"encrypted", result.encrypted},
          {"gpu_path", result.gpu_path},
          {"fallback_reason", result.fallback_reason},
          {"gib_per_s", row.gib_per_s()},
          {"gib_per_s_min", row.InGib(slowest)},
          {"gib_per_s_max", row.InGib(fastest)},
          {"spread", row.spread()},
          {"messages_per_s", row.messages_per_s()},
          {"messages", static_cast<uint64_t>(result.messages)},
          {"p50_us", result.p50_us},
          {"p99_us", result.p99_us},
          {"p999_us", result.p999_us},
          {"cpu_s_per_gib", OrNull(row.cpu_s_per_gib)},
          {"receiver_extra_mib", row.receiver_extra_mib},
          {"share_of_typical", OrNull(row.share_of_typical)}};
}

std::string CsvCell(const Json& value) {
  if (!value.is_string()) return value.is_null() ? "" : value.dump();
  std::string text = value.get<std::string>();
  // A spreadsheet would run it as a formula.
  if (!text.empty() && absl::StrContains("=+-@\t\r", text[0])) text = absl::StrCat("'", text);
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  return absl::StrCat("\"", absl::StrReplaceAll(text, {{"\"", "\"\""}}), "\"");
}

}  // namespace

Json ToJson(const Row& row, const Report& report) {
  const Flow& flow = row.flow;
  const Agent& source = report.agents[flow.source];
  const Agent& destination = report.agents[flow.destination];
  Json json = {{"op", NameOf(flow.work)},
               {"bytes", flow.bytes},
               {"window", flow.window},
               {"block_bytes", flow.block_size},
               {"pattern", NameOf(report.plan.pattern)},
               {"both_ways", report.plan.both_ways},
               {"background_bytes", report.plan.background},
               {"is_background", flow.is_background},
               {"device", DescribeDevice(report.plan.placement)},
               {"source", source.name},
               {"destination", destination.name},
               {"source_host", source.host_info.host},
               {"destination_host", destination.host_info.host},
               {"source_nic", row.source_nic},
               {"destination_nic", row.destination_nic},
               {"repeats", report.plan.repeats}};
  Row measured = row;
  if (!row.ok()) measured.result.messages_per_s = {0};
  const Json figures = FiguresOf(measured);
  for (const auto& [name, figure] : figures.items()) json[name] = row.ok() ? figure : Json();
  json["slow"] = row.slow;
  json["on_fallback"] = row.on_fallback;
  json["verified"] = row.ok();  // A wrong byte is an error.
  json["error"] = row.ok() ? Json() : Json(row.error);
  return json;
}

Json ToJson(const Report& report) {
  Json json = {{"results", Json::array()},
               {"totals", Json::array()},
               {"findings", report.findings},
               {"regressions", report.regressions}};
  for (const Row& row : report.rows) json["results"].push_back(ToJson(row, report));
  for (const Total& total : report.totals) {
    json["totals"].push_back({{"op", NameOf(total.work)},
                              {"bytes", total.bytes},
                              {"nic", total.nic},
                              {"links", total.flows},
                              {"gib_per_s", total.gib_per_s},
                              {"messages_per_s", total.messages_per_s}});
  }
  return json;
}

std::string ToCsv(const Report& report) {
  std::string heading;
  std::string lines;
  for (const Row& row : report.rows) {
    const Json fields = ToJson(row, report);
    heading.clear();
    for (const auto& [name, value] : fields.items()) {
      absl::StrAppend(&heading, name, ",");
      absl::StrAppend(&lines, CsvCell(value), ",");
    }
    heading.back() = lines.back() = '\n';
  }
  return heading + lines;
}

}  // namespace tensorferry::bench
