#include "jobs/worker/task_runner.h"

#include "base/exhaustion.h"
#include "base/limits.h"
#include "base/log.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kCallTimeout = 10s;
constexpr Nanos kRetireTimeout = 1s;
constexpr Nanos kStallCheckInterval = 100ms;

}  // namespace

TaskRunner::TaskRunner(JobHost& host, std::shared_ptr<const OpRegistry> ops, DataDirs dirs,
                       bool open_to_anyone)
    : host_(host),
      env_(new TaskEnv{host.engine(), host.devices(), std::move(ops), std::move(dirs),
                       host.allocation_limit(), open_to_anyone}),
      // A source and its sink wait for each other, so neither may wait for a thread.
      threads_(std::make_shared<KernelThreads>(4 * kMaxTasksOfWorker,
                                               KernelThreads::WhenExhausted::kFail)) {}

absl::Status TaskRunner::Start() {
  FERRY_RETURN_IF_ERROR(
      StartThread(reporter_, "ferry-report", [this](auto& stop) { ReportUntil(stop); }));
  return StartThread(puller_, "ferry-pull", [this](auto&) { PullUntilRetired(); });
}

void TaskRunner::Stop() {
  Retire();
  puller_ = {};
  reporter_ = {};
}

std::map<uint64_t, std::shared_ptr<Attempt>> TaskRunner::Attempts() const {
  const MutexLock lock(env_->mutex);
  return attempts_;
}

// Pulling.

void TaskRunner::PullUntilRetired() {
  Backoff backoff;
  while (!retired_.stop_requested()) {
    const absl::Status status = Pull();
    if (status.ok()) {
      backoff = {};
      continue;
    }
    // The heartbeats meet the same trouble, and warn of it.
    Log(LogLevel::kDebug, "cannot pull tasks: ", status.message());
    WaitLimit{.cancel = retired_.get_token()}.Pause(backoff.Next());
  }
  for (const auto& [id, attempt] : Attempts()) attempt->Conclude(v1::AttemptReport::RETURNED);
  Report({Now() + kRetireTimeout}, /*retired=*/true).IgnoreError();
}

absl::Status TaskRunner::Pull() {
  v1::PullTasksRequest request;
  *request.mutable_caller() = host_.caller();
  for (const auto& [job, session] : sessions_) request.add_jobs(job);
  {
    const MutexLock lock(env_->mutex);
    for (const auto& [id, attempt] : attempts_) {
      env_->unreported.contains(id) ? request.add_ended(id) : request.add_running(id);
    }
  }
  request.set_room(kMaxTasksOfWorker - std::min<size_t>(env_->busy, kMaxTasksOfWorker));
  FERRY_ASSIGN_OR_RETURN(
      v1::PullTasksResponse response,
      host_.master().Call(request, {Now() + kCallTimeout, retired_.get_token()}));
  if (response.master_admits_anyone()) env_->open_to_anyone = true;
  if (!response.unwanted_attempts().empty()) {
    const auto attempts = Attempts();
    for (uint64_t id : response.unwanted_attempts()) {
      const auto found = attempts.find(id);
      if (found != attempts.end()) found->second->Conclude(v1::AttemptReport::RETURNED);
    }
  }
  for (v1::PullTasksResponse::Handout& handout : *response.mutable_handouts()) Begin(handout);
  for (uint64_t job : response.ended_jobs()) Leave(job);
  return absl::OkStatus();
}

void TaskRunner::Begin(v1::PullTasksResponse::Handout& handout) {
  const auto job = std::make_shared<const v1::Job>(std::move(*handout.mutable_job()));
  const auto port = job->spec().has_output() ? std::shared_ptr<SessionPort>() : PortOf(*job);
  for (v1::Assignment& assignment : *handout.mutable_assignments()) {
    const uint64_t id = assignment.attempt();
    const auto attempt = std::make_shared<Attempt>(env_, job, std::move(assignment));
    {
      const MutexLock lock(env_->mutex);
      attempts_.emplace(id, attempt);
      if (attempts_.size() == 1) env_->changed.notify_all();
    }
    port.ok() ? attempt->Start(*threads_, *port)
              : attempt->Conclude(v1::AttemptReport::UNDELIVERED, port.status());
  }
}

absl::StatusOr<std::shared_ptr<SessionPort>> TaskRunner::PortOf(const v1::Job& job) {
  if (const auto found = sessions_.find(job.id()); found != sessions_.end()) {
    const ProgressEngine::Lock lock(*env_->engine);
    if (found->second.port->rendezvous() != nullptr) return found->second.port;
  }
  Leave(job.id());
  FERRY_ASSIGN_OR_RETURN(JobSession session,
                         host_.JoinJob(job, {Now() + kCallTimeout, retired_.get_token()}));
  return (sessions_[job.id()] = std::move(session)).port;
}

void TaskRunner::Leave(uint64_t job) {
  if (const auto left = sessions_.extract(job)) host_.Release(left.mapped().handle);
}

// Reporting.

void TaskRunner::ReportUntil(const std::stop_token& stop) {
  Backoff backoff;
  Instant next_check = Now();
  while (!stop.stop_requested()) {
    {
      const MutexLock lock(env_->mutex);
      env_->changed.wait(env_->mutex, stop, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(env_->mutex) {
        return !attempts_.empty();
      });
      env_->changed.wait_until(env_->mutex, stop, next_check,
                               [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(env_->mutex) {
                                 return !env_->unreported.empty();
                               });
    }
    if (const Instant now = Now(); now >= next_check) {
      next_check = now + kStallCheckInterval;
      for (const auto& [id, attempt] : Attempts()) attempt->FailIfStalled(now);
    }
    if (Report({Now() + kCallTimeout, stop}).ok()) {
      backoff = {};
    } else {
      WaitLimit{.cancel = stop}.Pause(backoff.Next());
    }
  }
}

absl::Status TaskRunner::Report(const WaitLimit& wait_limit, bool retired) {
  v1::ReportTasksRequest request;
  request.set_retired(retired);
  {
    const MutexLock lock(env_->mutex);
    for (const auto& [id, report] : env_->unreported) *request.add_reports() = report;
  }
  if (request.reports().empty() && !retired) return absl::OkStatus();
  *request.mutable_caller() = host_.caller();
  FERRY_RETURN_IF_ERROR(host_.master().Call(request, wait_limit).status());
  const MutexLock lock(env_->mutex);
  for (const v1::AttemptReport& report : request.reports()) {
    env_->unreported.erase(report.attempt());
    attempts_.erase(report.attempt());
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
