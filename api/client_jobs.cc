#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"

#include "api/client_impl.h"
#include "base/text.h"
#include "graph/ops/builtin_ops.h"
#include "jobs/specs.h"

namespace tensorferry {
namespace {

v1::JobSpec SpecOf(std::string_view dataset, const JobOptions& job, uint64_t id) {
  v1::JobSpec spec;
  spec.set_name(job.name.empty() ? absl::StrFormat("job-%012x", id >> 16) : job.name);
  spec.set_dataset(std::string(dataset));
  spec.set_epochs(job.epochs);
  if (job.shuffle_seed) spec.set_shuffle_seed(*job.shuffle_seed);
  spec.set_skip_failed(job.skip_failed);
  spec.mutable_filters()->Add(job.filters.begin(), job.filters.end());
  spec.set_min_consumers(job.min_consumers);
  spec.set_tasks_per_worker(job.tasks_per_worker);
  spec.set_stall_timeout_ms(absl::ToInt64Milliseconds(job.stall_timeout));
  spec.set_lease_ms(absl::ToInt64Milliseconds(job.lease));
  if (const std::optional<JobOutput>& given = job.output) {
    v1::JobOutput& output = *spec.mutable_output();
    output.set_dataset(given->dataset);
    output.set_folder(IsFileOp(given->sink) ? ResolveCallerPath(given->folder) : given->folder);
    *output.mutable_sink() = MakeOpUse(given->sink, given->sink_args);
    *output.mutable_source() = MakeOpUse(given->source, given->source_args);
  }
  return spec;
}

JobInfo InfoOf(const v1::JobStatus& status) {
  const v1::JobSpec& spec = status.job().spec();
  const v1::JobProgress& progress = status.progress();
  JobInfo info;
  info.name = spec.name();
  info.dataset = spec.dataset();
  info.output = spec.output().dataset();
  info.state = static_cast<JobInfo::State>(progress.state());
  info.error = progress.error();
  info.waiting_for = status.waiting_for();
  info.epochs = static_cast<int>(spec.epochs());
  info.tasks = status.job().dataset().tasks() * spec.epochs();
  info.running = status.open();
  info.finished = progress.finished();
  info.skipped = progress.skipped();
  info.elements = progress.elements();
  info.elapsed = absl::Nanoseconds(progress.age_ns());
  info.consumers.assign(status.consumers().begin(), status.consumers().end());
  std::ranges::sort(info.consumers, WorkerNameLess);
  for (const auto& [name, history] : progress.workers()) {
    info.workers.push_back({name, history.assigned(), history.finished(), history.failed(),
                            absl::Nanoseconds(history.busy_ns())});
  }
  std::ranges::sort(info.workers, WorkerNameLess, &WorkerHistory::name);
  for (const v1::SkippedTask& skip : status.skipped()) {
    info.skipped_tasks.push_back(
        {static_cast<int64_t>(skip.index()), skip.epoch(), skip.description(), skip.error()});
  }
  return info;
}

}  // namespace

std::string_view NameOf(JobInfo::State state) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"running", "succeeded", "failed", "cancelled", "collected"});
  const auto index = static_cast<size_t>(state);
  return index < kNames.size() ? kNames[index] : "unknown";
}

absl::StatusOr<JobInfo> Client::SubmitJob(std::string_view dataset, const JobOptions& job,
                                          const CallOptions& options) {
  v1::SubmitJobRequest request;
  request.set_id(RandomId());
  *request.mutable_spec() = SpecOf(dataset, job, request.id());
  const absl::Status checked = CheckJobSpec(request.spec());
  const auto response = checked.ok() ? impl_->Call(request, options) : checked;
  if (response.ok()) return InfoOf(response->status());
  return WithContext("cannot submit the job" + (job.name.empty() ? "" : " " + Quoted(job.name)),
                     response.status());
}

absl::StatusOr<JobInfo> Client::DescribeJob(std::string_view name, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckNameOfJob(name));
  v1::DescribeJobRequest request;
  request.set_name(std::string(name));
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(request, options));
  return InfoOf(response.status());
}

absl::StatusOr<std::vector<JobInfo>> Client::ListJobs(const CallOptions& options) {
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(v1::ListJobsRequest(), options));
  std::vector<JobInfo> jobs;
  for (const v1::JobStatus& status : response.jobs()) jobs.push_back(InfoOf(status));
  return jobs;
}

absl::StatusOr<JobInfo> Client::WaitJob(std::string_view name, const CallOptions& options) {
  using namespace std::chrono_literals;
  const WaitLimit wait_limit = impl_->LimitOf(options);
  for (Nanos pause = 5ms;; pause = std::min<Nanos>(2 * pause, 200ms)) {
    // The last poll gets time of its own, so that the error can say how far the job is.
    FERRY_ASSIGN_OR_RETURN(
        JobInfo job,
        DescribeJob(name, Impl::Until(std::max(wait_limit.deadline, Now() + 1s), options)));
    if (job.state == JobInfo::State::kSucceeded) return job;
    if (job.state != JobInfo::State::kRunning) {
      return Error(absl::StatusCode::kAborted, Quoted(name), ": ", job.error);
    }
    if (Now() >= wait_limit.deadline) {
      return Error(absl::StatusCode::kDeadlineExceeded, "the job ", Quoted(name),
                   " has finished only ", job.finished, " of ", job.tasks, " tasks",
                   job.waiting_for.empty() ? "" : ": ", job.waiting_for);
    }
    wait_limit.Pause(pause);
  }
}

absl::StatusOr<JobInfo> Client::CancelJob(std::string_view name, const CallOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckNameOfJob(name));
  v1::CancelJobRequest request;
  request.set_name(std::string(name));
  FERRY_ASSIGN_OR_RETURN(const auto response, impl_->Call(request, options));
  return InfoOf(response.status());
}

}  // namespace tensorferry
