#include "perf/report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#include "base/text.h"

namespace tensorferry {

std::string TableHeading() {
  return absl::StrFormat("%-9s %9s  %-9s %8s %11s %10s %10s  %s", "op", "size", "transport",
                         "GiB/s", "messages/s", "p50 us", "p99 us", "verified");
}

std::string TableLine(const BenchRow& row) {
  const BenchResult& result = row.result;
  const std::string start =
      absl::StrFormat("%-9s %9s  ", row.bench.op, FormatByteSize(row.bench.bytes));
  if (!result.error.empty()) return start + "failed: " + result.error;
  return start + absl::StrFormat("%-9s %8.3f %11.0f %10.2f %10.2f  %s", result.transport,
                                 row.gib_per_s(), result.messages_per_s, result.p50_us,
                                 result.p99_us, result.verified ? "yes" : "no");
}

nlohmann::ordered_json ToJson(const BenchRow& row) {
  using Json = nlohmann::ordered_json;
  const BenchResult& result = row.result;
  const auto measured = [&](Json value) {
    return result.error.empty() ? std::move(value) : Json();
  };
  const bool reads = row.bench.op == "read";
  return {{"op", row.bench.op},
          {"bytes", row.bench.bytes},
          {"window", row.bench.window},
          {"source", reads ? kBenchDestination : kBenchSource},
          {"destination", reads ? kBenchSource : kBenchDestination},
          {"transport", measured(result.transport)},
          {"fallback_reason", measured(result.fallback_reason)},
          {"device", row.bench.gpu < 0 ? "cpu" : absl::StrCat("cuda:", row.bench.gpu)},
          {"gpu_path", measured(result.gpu_path)},
          {"gib_per_s", measured(row.gib_per_s())},
          {"messages_per_s", measured(result.messages_per_s)},
          {"p50_us", measured(result.p50_us)},
          {"p99_us", measured(result.p99_us)},
          {"receiver_extra_mib", measured(result.extra_memory_mib)},
          {"verified", result.verified},
          {"error", result.error.empty() ? Json() : Json(result.error)}};
}

}  // namespace tensorferry
