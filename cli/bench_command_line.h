// The flags of `tensorferry bench`.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

#include "cli/commands.h"
#include "cli/flags.h"

namespace tensorferry {

// A parser that maps one of `names` to the enumerator with the same index.
template <typename Enum, size_t kCount>
auto OneOf(const char* what, const std::array<const char*, kCount>& names) {
  return [what, &names](std::string_view text) -> absl::StatusOr<Enum> {
    const std::string name = absl::StrReplaceAll(absl::AsciiStrToLower(Absl(text)), {{"_", "-"}});
    const auto* found = std::find(names.begin(), names.end(), name);
    if (found != names.end()) return static_cast<Enum>(found - names.begin());
    return Invalid(Quoted(text), " is not ", what, "; choose ",
                   absl::StrJoin(names.begin(), names.end() - 1, ", "), " or ", names.back());
  };
}

// "8,1K..8K" is 8, 1K, 2K, 4K and 8K.
inline absl::StatusOr<std::vector<uint64_t>> ParseSizes(const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> items, ParseTexts(text));
  std::vector<uint64_t> sizes;
  for (const std::string& item : items) {
    const std::vector<std::string> ends = absl::StrSplit(item, absl::MaxSplits("..", 1));
    FERRY_ASSIGN_OR_RETURN(uint64_t size, ParseByteSize(ends.front()));
    FERRY_ASSIGN_OR_RETURN(const uint64_t last, ParseByteSize(ends.back()));
    if (size > last) return Invalid("the range ", Quoted(item), " must go up");
    while (size < last) {
      sizes.push_back(size);
      size = size > last / 2 ? last : std::max<uint64_t>(2 * size, 1);
    }
    sizes.push_back(last);
  }
  return sizes;
}

inline absl::StatusOr<uint64_t> ParseBlockSize(const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const uint64_t size, ParseByteSize(text));
  if (size > 0 && size % 8 == 0) return size;
  return Invalid(Quoted(text), " is not a multiple of 8 bytes");
}

inline absl::StatusOr<double> ParseShare(const std::string& text) {
  absl::string_view number = absl::StripAsciiWhitespace(text);
  const double whole = absl::ConsumeSuffix(&number, "%") ? 100 : 1;
  double share = 0;
  if (absl::SimpleAtod(number, &share) && share >= 0 && share <= whole) return share / whole;
  return Invalid(Quoted(text), " is not a share from 0 to 1, such as 0.8 or 80%");
}

inline absl::StatusOr<bench::Placement> ParsePlacement(const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
  FERRY_ASSIGN_OR_RETURN(const std::optional<DeviceId> device, name.device());
  if (device) return bench::Placement{device->type == DeviceType::kGpu, name.index};
  return Invalid(Quoted(text), " is not a device, such as cpu or cuda:0");
}

inline void AddBenchOptions(Command& command, BenchRequest& request) {
  bench::Plan& plan = request.plan;
  const auto parse_seconds = [](const std::string& text) -> absl::StatusOr<double> {
    FERRY_ASSIGN_OR_RETURN(const absl::Duration span, ParseSeconds(text));
    return absl::ToDoubleSeconds(std::min(span, absl::Hours(24)));
  };
  command.Option(
      "--op", "LIST", plan.workloads,
      ListOf<bench::Workload>(OneOf<bench::Workload>("an operation", bench::kWorkloadNames)),
      "Any of send, pingpong, read, write, kv and weights (send,pingpong)");
  command.Option("--sizes", "LIST", plan.sizes, ParseSizes,
                 "Message sizes; 8..64M doubles (8,64K,1M,64M)");
  command.Option("--pattern", "NAME", plan.pattern,
                 OneOf<bench::Pattern>("a pattern", bench::kPatternNames),
                 "pair, all-pairs, fan-out, fan-in or all-to-all (pair)");
  command.Switch("--both-ways", plan.both_ways, "Use each link in both directions at once");
  command.Option("--nic", "LIST", plan.nics, ParseTexts,
                 "Measure these RDMA ports or interfaces one by one, or `all`");
  command.Option("--device", "DEVICE", plan.placement, ParsePlacement,
                 "Where the tensors are: cpu, cuda:N, or cuda for a GPU each (cpu)");
  command.Switch("--no-staging", request.no_staging,
                 "Fail rather than move GPU memory through the host");
  command.Option("--seconds", "SECONDS", plan.seconds, parse_seconds,
                 "Timed length of each measurement (1)");
  command.Option("--repeats", "N", plan.repeats, NumberIn(1, 1000),
                 "The parts of that time, whose median counts (5)");
  command.Option("--window", "N", plan.window, NumberIn(1, 10'000),
                 "Transfers in flight; 1 measures a blocking call");
  command.Option("--block-size", "SIZE", plan.block_size, ParseBlockSize, "For --op kv (4K)");
  command.Option("--background", "SIZE", plan.background, ParseByteSize,
                 "Stream messages of this size on each link meanwhile");

  command.Option("--processes", "N", request.processes, NumberIn(2, 1024),
                 "How many to start on this host (2 for a pair, or else 4)");
  command.Option("--workers", "LIST", request.workers,
                 ListOf<std::string>(AsWritten(DeviceName::Parse)),
                 "With --master: which, such as a/0,/job:b (all)");

  command.Option("--fail-below", "SHARE", plan.fail_below, ParseShare,
                 "Fail if a link has less than this share of a typical link's speed");
  command.Option("--baseline", "FILE", request.baseline, SomeText,
                 "Fail on a regression from what an earlier --json printed");
  command.Option("--tolerance", "SHARE", request.tolerance, ParseShare,
                 "The loss of speed that is no regression yet (0.2)");
  command.Option("--csv", "FILE", request.csv, SomeText, "Write the rows there");
  command.Option("--html", "FILE", request.html, SomeText, "Write a report with charts there");
}

}  // namespace tensorferry
