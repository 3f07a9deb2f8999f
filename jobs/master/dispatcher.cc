#include "jobs/master/dispatcher.h"

#include <algorithm>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "jobs/master/scheduler.h"

namespace tensorferry {
namespace {

constexpr Nanos kSaveAllEvery = std::chrono::seconds(1);
// A longer gap between rounds means that the master was stopped, and could hear nobody.
constexpr Nanos kMaxRoundSpan = std::chrono::seconds(1);

template <typename Response, typename Found>
absl::StatusOr<Response> WithStatusOf(const Found& job, bool brief = false) {
  FERRY_RETURN_IF_ERROR(job.status());
  Response response;
  *response.mutable_status() = (*job)->Describe(brief);
  return response;
}

absl::Status UnknownJob() {
  return absl::AbortedError("the master does not know the job; it may have restarted");
}

std::string ExplainNoEligibleWorker(const v1::Job& job) {
  const v1::JobSpec& spec = job.spec();
  return absl::StrCat(
      "no worker that runs tasks", spec.filters().empty() ? "" : " and matches the job's filters",
      " has the source ", Quoted(job.dataset().source().op()),
      spec.has_output() ? " and the sink " + Quoted(spec.output().sink().op()) : "");
}

}  // namespace

absl::Status Dispatcher::Restore(Journal* journal, const std::vector<Record>& stored, Instant now) {
  last_round_ = now;
  absl::Status status = datasets_.Restore(journal, stored);
  if (status.ok()) status = jobs_.Restore(journal, stored);
  stopped_ = !status.ok();
  return status;
}

// Clients' calls.

absl::StatusOr<v1::CreateDatasetResponse> Dispatcher::Answer(
    const v1::CreateDatasetRequest& request) {
  FERRY_RETURN_IF_ERROR(jobs_.CheckNotOutput(request.dataset().name()));
  return datasets_.Create(request);
}

absl::StatusOr<v1::ReadDatasetResponse> Dispatcher::Answer(const v1::ReadDatasetRequest& request) {
  return datasets_.Read(request);
}

absl::StatusOr<v1::ListDatasetsResponse> Dispatcher::Answer(
    const v1::ListDatasetsRequest& /*request*/) {
  return datasets_.List();
}

absl::StatusOr<v1::DeleteDatasetResponse> Dispatcher::Answer(
    const v1::DeleteDatasetRequest& request) {
  // A job whose end is not stored yet would need its dataset after a restart.
  FERRY_RETURN_IF_ERROR(jobs_.Save(Job::Unsaved::kBeforeAnswering));
  FERRY_RETURN_IF_ERROR(jobs_.CheckNotInput(request.name()));
  FERRY_RETURN_IF_ERROR(datasets_.Delete(request));
  return v1::DeleteDatasetResponse();
}

absl::StatusOr<v1::SubmitJobResponse> Dispatcher::Answer(const v1::SubmitJobRequest& request) {
  // A job's end must be stored before its name, or its output's, is used again.
  FERRY_RETURN_IF_ERROR(jobs_.Save(Job::Unsaved::kBeforeAnswering));
  needs_round_ = true;
  return WithStatusOf<v1::SubmitJobResponse>(jobs_.Submit(request));
}

absl::StatusOr<v1::DescribeJobResponse> Dispatcher::Answer(const v1::DescribeJobRequest& request) {
  return WithStatusOf<v1::DescribeJobResponse>(jobs_.Find(request.name()), request.brief());
}

absl::StatusOr<v1::ListJobsResponse> Dispatcher::Answer(const v1::ListJobsRequest& /*request*/) {
  v1::ListJobsResponse response;
  for (const Job& job : jobs_.jobs()) *response.add_jobs() = job.Describe(/*brief=*/true);
  return response;
}

absl::StatusOr<v1::CancelJobResponse> Dispatcher::Answer(const v1::CancelJobRequest& request) {
  needs_round_ = true;
  return WithStatusOf<v1::CancelJobResponse>(jobs_.Cancel(request.name()));
}

// Workers' and consumers' calls.

void Dispatcher::Serve(const v1::PullTasksRequest& request, const RpcContext& rpc,
                       const Reply<v1::PullTasksResponse>& reply) {
  const auto worker = registry_.Find(request.caller());
  if (!worker.ok()) return reply(worker.status());
  task_workers_.Pull(**worker, request, rpc, reply);
  needs_round_ |=
      std::any_of(jobs_.jobs().rbegin(), jobs_.jobs().rend(), std::mem_fn(&Job::running));
}

absl::StatusOr<v1::ReportTasksResponse> Dispatcher::Answer(const v1::ReportTasksRequest& request) {
  FERRY_RETURN_IF_ERROR(registry_.Find(request.caller()).status());
  for (const v1::AttemptReport& report : request.reports()) {
    task_workers_.OnReported(request.caller().incarnation(), report.attempt());
    if (Job* job = jobs_.Find(report.job())) job->OnReport(report);
  }
  if (request.retired()) RequeueTasksOf(request.caller().incarnation());
  needs_round_ = true;
  return v1::ReportTasksResponse();
}

// This cannot wait for the next round, by which the worker may be gone and would count as dead.
void Dispatcher::RequeueTasksOf(uint64_t incarnation) {
  task_workers_.Retire(incarnation);
  for (Job& job : jobs_.jobs()) {
    job.ReviewAttempts([&](const Job::Turn& turn) {
      return turn.incarnation() == incarnation ? Job::AttemptState::kLost
                                               : Job::AttemptState::kRunning;
    });
  }
}

void Dispatcher::Serve(const v1::ConsumeJobRequest& request, const RpcContext& rpc,
                       const Reply<v1::ConsumeJobResponse>& reply) {
  const auto worker = registry_.Find(request.caller());
  if (!worker.ok()) return reply(worker.status());
  if (rpc.dropped.stop_requested()) return reply(CallerGone());
  Job* job = jobs_.Find(request.job());
  if (job == nullptr) return reply(UnknownJob());
  if (absl::Status status = job->OnConsumerCall(request, (*worker)->worker.name()); !status.ok())
    return reply(status);
  consumer_calls_.push_back({request.job(), request.consumer(), reply});
  needs_round_ |= job->unsaved() == Job::Unsaved::kBeforeAnswering;
}

// Rounds.

void Dispatcher::Dispatch(Instant now) {
  needs_round_ = false;
  const Nanos span = std::min(now - std::exchange(last_round_, now), kMaxRoundSpan);
  datasets_.Advance(span);
  task_workers_.BeginRound(span);
  for (Job& job : jobs_.jobs()) {
    if (!job.running()) continue;
    job.Advance(span);
    job.ReviewConsumers(std::bind_front(&TaskWorkerTable::IsAlive, &task_workers_));
    job.ReviewAttempts(std::bind_front(&TaskWorkerTable::ReviewAttempt, &task_workers_));
  }
  for (Job& job : jobs_.jobs()) {
    if (job.running()) Schedule(job);
  }
  Save(now);
  task_workers_.EndRound(now, [this](uint64_t id) {
    const Job* job = jobs_.Find(id);
    return job != nullptr && job->running();
  });
  AnswerConsumers();
}

void Dispatcher::Schedule(Job& job) {
  if (!storage_status_.ok()) return job.set_blocked_reason(std::string(storage_status_.message()));
  const std::vector<TaskWorker*>& eligible = task_workers_.EligibleFor(job.info());
  job.set_blocked_reason(eligible.empty() ? ExplainNoEligibleWorker(job.info()) : "");
  AssignTasks(job, eligible);
  job.EndIdleConsumers();
}

void Dispatcher::Save(Instant now) {
  const bool all = now >= next_full_save_;
  if (!all && !storage_status_.ok()) return;
  if (all) next_full_save_ = now + kSaveAllEvery;
  const absl::Status status =
      jobs_.Save(all ? Job::Unsaved::kEventually : Job::Unsaved::kBeforeAnswering);
  if (!status.ok()) task_workers_.WithdrawHandouts();
  if (status.ok() != storage_status_.ok()) {
    status.ok() ? Log(LogLevel::kWarning, "jobs go on")
                : Log(LogLevel::kError, status.message(), "; jobs wait until it can");
  }
  storage_status_ = status;
}

void Dispatcher::AnswerConsumers() {
  for (const ConsumerCall& call : std::exchange(consumer_calls_, {})) {
    const Job* job = jobs_.Find(call.job);
    if (job == nullptr) {
      call.reply(UnknownJob());
    } else if (!storage_status_.ok() && job->unsaved() == Job::Unsaved::kBeforeAnswering) {
      call.reply(absl::ResourceExhaustedError(storage_status_.message()));
    } else {
      call.reply(job->AnswerFor(call.consumer));
    }
  }
}

void Dispatcher::Shutdown() {
  if (std::exchange(stopped_, true)) return;
  jobs_.Save(Job::Unsaved::kEventually).IgnoreError();
  task_workers_.Shutdown();
  for (const ConsumerCall& call : std::exchange(consumer_calls_, {})) call.reply(MasterStopping());
}

}  // namespace tensorferry
