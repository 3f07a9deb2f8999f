#include <unistd.h>

#include <future>
#include <set>
#include <thread>

#include "base/config/launch.h"
#include "base/config/settings.h"
#include "base/exhaustion.h"
#include "base/log.h"
#include "base/status.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "devices/device_manager.h"
#include "formats/output_file.h"
#include "perf/bench/driver/run_bench.h"
#include "perf/bench/report/formats.h"
#include "perf/common/line_socket.h"

namespace tensorferry {
namespace {

using bench::AgentGroup;
using bench::Report;

// The baseline and the output files. They are opened before measuring, so that a wrong path is
// reported at once.
class ReportFiles {
 public:
  absl::Status Open(const BenchRequest& request) {
    if (!request.baseline.empty()) {
      FERRY_ASSIGN_OR_RETURN(baseline_, bench::Baseline::Load(request.baseline));
    }
    for (const auto& [path, format] :
         {std::pair(request.csv, &bench::ToCsv), std::pair(request.html, &bench::ToHtml)}) {
      if (path.empty()) continue;
      FERRY_ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file, OutputFile::Create(path));
      outputs_.emplace_back(std::move(file), format);
    }
    return absl::OkStatus();
  }

  absl::Status Compare(Report& report, double tolerance) const {
    if (!baseline_) return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(report.regressions, baseline_->Regressions(report, tolerance));
    return absl::OkStatus();
  }

  absl::Status Write(const Report& report) const {
    if (report.rows.empty()) return absl::OkStatus();
    absl::Status status;
    for (const auto& [file, format] : outputs_) {
      const std::string text = format(report);
      const absl::Status appended = file->Append(std::as_bytes(std::span(text)));
      status.Update(appended.ok() ? file->Commit() : appended);
    }
    return status;
  }

 private:
  std::optional<bench::Baseline> baseline_;
  std::vector<std::pair<std::unique_ptr<OutputFile>, std::string (*)(const Report&)>> outputs_;
};

void ShowSummary(const Report& report, Console& console) {
  for (const bench::Matrix& matrix : MatricesOf(report))
    console.Say("\n" + Printable(matrix.title) + "\n" + FormatTable(ToCells(matrix, report)));
  std::set<std::string> gpu_paths;
  for (const bench::Row& row : report.rows) {
    if (report.plan.placement.on_gpu && row.ok()) gpu_paths.insert(row.result.gpu_path);
  }
  for (const std::string& path : gpu_paths)
    console.Say("The path of GPU memory: " + Printable(path));
  for (const std::string& reason : FallbackReasons(report))
    console.Say("Nothing faster was used. " + reason);
  for (const std::string& finding : report.findings) console.Say(Printable(finding));
  for (const std::string& loss : report.regressions) console.Say("Regression: " + Printable(loss));
  if (console.json()) console.Report("", ToJson(report));
}

absl::Status RunAndReport(const BenchRequest& request, const ReportFiles& files, AgentGroup& group,
                          bool is_local, Console& console) {
  const bench::Plan& plan = request.plan;
  const bench::Table table(
      plan, group.agents(),
      !is_local || plan.pattern != bench::Pattern::kPair || plan.both_ways || !plan.nics.empty());
  console.Say(table.Heading());
  const auto show = [&](const std::vector<bench::Row>& rows,
                        const std::optional<bench::Total>& total) {
    std::set<std::string> errors;
    for (const bench::Row& row : rows) {
      console.Say(table.Line(row));
      if (console.json() && !row.ok() && errors.insert(row.error).second)
        Log(LogLevel::kError, row.error);
    }
    if (total) console.Say(table.Line(*total));
  };
  Report report = RunBench(plan, group, console.interrupt(), show);
  absl::Status status = files.Compare(report, request.tolerance);
  ShowSummary(report, console);
  status.Update(files.Write(report));
  if (console.interrupt().stop_requested()) return absl::CancelledError("interrupted");
  status.Update(CheckReport(report));
  return status;
}

absl::Status RunUnderLauncher(const BenchRequest& request, WorkerOptions options,
                              const Launch& launch, Console& console) {
  if (!launch.world_size())
    return Invalid("the launcher does not say how many ranks there are; set WORLD_SIZE");
  if (!request.workers.empty())
    return Invalid(
        "--workers chooses among running workers, but this is one of a launcher's ranks");
  std::optional<Master> master;
  if (options.master.empty()) {
    FERRY_ASSIGN_OR_RETURN(const Launch::OwnMaster own,
                           launch.PlaceMaster(options.credentials, options.insecure));
    options.master = own.address;
    if (launch.rank() == 0) {
      MasterOptions embedded = BuiltIn<MasterOptions>();
      embedded.listen = own.listen;
      embedded.credentials = options.credentials;
      embedded.insecure = options.insecure;
      absl::StatusOr<Master> started = Master::Start(embedded);
      FERRY_RETURN_IF_ERROR(WithContext(
          "cannot start a master (TENSORFERRY_LAUNCH_PORT sets its port)", started.status()));
      master = *std::move(started);
    }
  }
  if (launch.rank() != 0) return bench::ServeAsRank(options, launch.rank());

  std::promise<absl::Status> served;
  const std::shared_future<absl::Status> outcome = served.get_future();
  std::jthread own_rank;
  FERRY_RETURN_IF_ERROR(CatchExhaustion([&] {
    own_rank = std::jthread([&served, agent = options](const std::stop_token& done) mutable {
      agent.cancel = done;
      served.set_value(bench::ServeAsRank(agent, 0));
    });
  }));
  const auto check_own_rank = [&] {
    const bool ended = outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    return ended ? outcome.get() : absl::OkStatus();
  };
  // The other ranks are waiting, and must be told even if the files are wrong.
  FERRY_ASSIGN_OR_RETURN(const auto group,
                         AgentGroup::OfRanks(options, launch.world_size().value(), check_own_rank));
  ReportFiles files;
  FERRY_RETURN_IF_ERROR(files.Open(request));
  return RunAndReport(request, files, *group, /*is_local=*/false, console);
}

}  // namespace

absl::Status RunBenchCommand(BenchRequest request, WorkerOptions options, Console& console) {
  constexpr double kMaxTimeoutSeconds = 1e6;  // JSON has no infinity.
  bench::Plan& plan = request.plan;
  plan.transport = std::exchange(options.transport, Transport::kAuto);
  plan.data_interface = std::exchange(options.data_interface, "");
  plan.encrypt = options.encrypt;
  plan.rdma = options.rdma;
  plan.allow_staging = !request.no_staging;
  plan.timeout_seconds = std::min(absl::ToDoubleSeconds(options.timeout), kMaxTimeoutSeconds);
  if (!plan.nics.empty() && plan.transport == Transport::kShm)
    return Invalid("--nic needs a transport that uses one, unlike shm");
  RaiseDescriptorLimit();

  if (!request.processes) {
    FERRY_ASSIGN_OR_RETURN(const std::optional<Launch> launch, Launch::Read());
    // A stray RANK=0 is no launch.
    if (launch && (launch->rank() > 0 || launch->world_size() > 1))
      return RunUnderLauncher(request, std::move(options), *launch, console);
  }
  ReportFiles files;
  FERRY_RETURN_IF_ERROR(files.Open(request));
  if (!request.processes && !options.master.empty()) {
    FERRY_ASSIGN_OR_RETURN(const auto group, AgentGroup::OfWorkers(options, request.workers));
    return RunAndReport(request, files, *group, /*is_local=*/false, console);
  }
  if (!request.workers.empty()) return Invalid("--workers needs --master, and no --processes");
  if (plan.placement.on_gpu)
    FERRY_RETURN_IF_ERROR(
        OpenDevices({}, {.devices = {{plan.placement.gpu.value_or(0)}}}).status());
  // The children may need a token of their own, which must not decide this.
  if (!bench::HasCredentials(options)) plan.encrypt = plan.encrypt.value_or(false);
  const int count = request.processes.value_or(plan.pattern == bench::Pattern::kPair ? 2 : 4);
  return RunAndReport(request, files, *AgentGroup::OfChildren(options, count), /*is_local=*/true,
                      console);
}

absl::Status RunBenchChild(const std::string& master, int rank, const Console& console) {
  dup2(STDERR_FILENO, STDOUT_FILENO);  // Nobody reads it, and UCX may be told to log there.
  const std::optional<std::string> token = ReceiveLine(STDIN_FILENO);
  if (!token) return absl::UnavailableError("the benchmark that started this process has gone");
  WorkerOptions options = bench::PrivateWorkerOptions(*token);
  options.master = master;
  options.cancel = console.interrupt();
  const absl::Status status = bench::ServeAsRank(options, rank);
  return console.interrupt().stop_requested() ? absl::OkStatus() : status;
}

}  // namespace tensorferry
