#include "perf/bench.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/clock.h"
#include "base/status.h"
#include "devices/worker_devices.h"
#include "perf/child_process.h"
#include "tensorferry/master.h"

namespace tensorferry {
namespace {

int DefaultWindow(uint64_t bytes) {
  constexpr uint64_t kBytesInFlight = 4 << 20;
  // Beside a message this long, the round trip between two of them is nothing.
  if (bytes > 4 * kBytesInFlight) return 1;
  return static_cast<int>(
      std::clamp<uint64_t>(kBytesInFlight / std::max<uint64_t>(bytes, 1), 2, 64));
}

struct End {
  const char* role;
  const char* name;
  std::unique_ptr<ChildProcess> process = nullptr;
  std::string output = {};
  std::optional<BenchResult> result = {};
};

// Reads what the process has printed. Once it has ended, fills in its result.
absl::Status Collect(End& end) {
  std::array<char, 4096> buffer{};
  if (const ssize_t count = read(end.process->socket(), buffer.data(), buffer.size()); count > 0) {
    end.output.append(buffer.data(), count);
    return absl::OkStatus();
  }
  const int status = end.process->Wait();
  // UCX, if told to log, prints before the result.
  const size_t start = std::min(end.output.rfind("{\"error\""), end.output.size());
  const auto json = nlohmann::json::parse(
      end.output.substr(start, end.output.find('\n', start) - start), nullptr, false);
  if (!json.is_object()) {
    return Error(absl::StatusCode::kUnavailable, end.name,
                 WIFSIGNALED(status) ? " was killed by signal " : " exited with status ",
                 WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
  }
  end.result = json.get<BenchResult>();
  return end.result->error.empty() ? absl::OkStatus() : absl::UnknownError(end.result->error);
}

absl::StatusOr<BenchResult> RunCase(BenchCase bench, const std::stop_token& cancel) {
  const double needed =
      2.0 * std::max(bench.window, bench.op == "pingpong" || bench.op == "read" ? 2 : 1) *
      static_cast<double>(bench.bytes);
  if (needed >
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE))) {
    return absl::ResourceExhaustedError(
        "its buffers would not fit this host's memory; lower the size or --window");
  }
  FERRY_ASSIGN_OR_RETURN(const Master master,
                         Master::Start({.listen = "127.0.0.1:0", .credentials = {}}));
  bench.master = master.address();
  std::array<End, 2> ends = {End{"source", kBenchSource}, End{"destination", kBenchDestination}};
  for (End& end : ends) {
    FERRY_ASSIGN_OR_RETURN(end.process, ChildProcess::Start({kBenchPeerCommand, end.role,
                                                             nlohmann::json(bench).dump()}));
  }
  // A pass that outlasts its seconds still ends within its last messages' timeouts.
  const Patience patience{After(absl::Seconds(2 * bench.seconds + 4 * bench.timeout_seconds)),
                          cancel};
  while (!ends[0].result || !ends[1].result) {
    if (patience.exhausted())
      return absl::DeadlineExceededError("the workers did not finish in time");
    std::array<pollfd, 2> fds{};
    for (size_t i = 0; i < ends.size(); ++i)
      fds[i] = {ends[i].result ? -1 : ends[i].process->socket(), POLLIN, 0};
    poll(fds.data(), fds.size(), /*timeout=*/200);
    for (size_t i = 0; i < ends.size(); ++i) {
      if (fds[i].revents != 0) FERRY_RETURN_IF_ERROR(Collect(ends[i]));
    }
  }
  BenchResult result = *ends[0].result;
  result.verified &= ends[1].result->verified;
  // The two agree, except for what only one end had to do.
  if (const std::string& theirs = ends[1].result->fallback_reason;
      theirs.size() > result.fallback_reason.size()) {
    result.fallback_reason = theirs;
  }
  if (bench.op != "read") result.extra_memory_mib = ends[1].result->extra_memory_mib;
  if (!result.verified) return absl::DataLossError("the bytes that arrived were not the ones sent");
  return result;
}

}  // namespace

absl::Status RunBench(const BenchPlan& plan, const std::stop_token& cancel,
                      const std::function<void(const BenchRow&)>& on_row) {
  constexpr double kAsGoodAsNever = 1e9;  // JSON has no infinity.
  if (plan.gpu) FERRY_RETURN_IF_ERROR(OpenDevices({}, {.devices = {{*plan.gpu}}}).status());
  size_t failures = 0;
  for (const std::string& op : plan.ops) {
    for (uint64_t bytes : plan.sizes) {
      BenchRow row;
      row.bench = {.op = op,
                   .bytes = bytes,
                   .window = op != "pingpong" ? plan.window.value_or(DefaultWindow(bytes)) : 1,
                   .seconds = plan.seconds,
                   .transport = std::string(NameOf(plan.transport)),
                   .master = "",
                   .timeout_seconds = std::min(absl::ToDoubleSeconds(plan.timeout), kAsGoodAsNever),
                   .rdma = plan.rdma,
                   .gpu = plan.gpu.value_or(-1),
                   .allow_staging = plan.allow_staging};
      const absl::StatusOr<BenchResult> result = RunCase(row.bench, cancel);
      if (cancel.stop_requested()) return absl::CancelledError("interrupted");
      row.result = result.value_or(BenchResult());
      row.result.error = std::string(result.status().message());
      failures += result.ok() ? 0 : 1;
      on_row(row);
    }
  }
  if (failures == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kUnknown, failures, " of ", plan.ops.size() * plan.sizes.size(),
               " measurements failed");
}

}  // namespace tensorferry
