#include "jobs/master/task_worker_table.h"

#include <algorithm>

#include "control/sessions/session_config.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {
namespace {

constexpr Nanos kMaxPullWait = std::chrono::seconds(5);

bool HasOp(const WorkerRegistry::Entry& worker, const v1::OpUse& use, v1::OpSignature::Kind kind) {
  return IsFileOp(use.op()) ||
         std::any_of(worker.ops.begin(), worker.ops.end(), [&](const v1::OpSignature& op) {
           return op.name() == use.op() && op.kind() == kind;
         });
}

void Answer(TaskWorker& worker, absl::StatusOr<v1::PullTasksResponse> response) {
  if (worker.reply) std::exchange(worker.reply, nullptr)(std::move(response));
}

}  // namespace

void TaskWorker::AddAssignment(const v1::Job& job, v1::Assignment assignment) {
  auto& handouts = *response.mutable_handouts();
  if (handouts.empty() || handouts.rbegin()->job().id() != job.id()) {
    *handouts.Add()->mutable_job() = job;
  }
  wanted.insert(assignment.attempt());
  *handouts.rbegin()->add_assignments() = std::move(assignment);
  --room;
}

void TaskWorkerTable::Pull(const WorkerRegistry::Entry& registered,
                           const v1::PullTasksRequest& request, const RpcContext& rpc,
                           const Reply<v1::PullTasksResponse>& reply) {
  const auto [entry, is_new] = workers_.try_emplace(registered.worker.incarnation());
  if (is_new) eligible_.clear();
  TaskWorker& worker = entry->second;
  Answer(worker, v1::PullTasksResponse());  // An earlier pull, which the worker has given up.
  worker.incarnation = entry->first;
  worker.name = registered.worker.name();
  worker.reply = reply;
  worker.rpc = rpc;
  worker.running = {request.running().begin(), request.running().end()};
  worker.ended = {request.ended().begin(), request.ended().end()};
  worker.room = std::min<size_t>(request.room(), kMaxTasksOfWorker);
  worker.jobs.assign(request.jobs().begin(), request.jobs().end());
}

void TaskWorkerTable::OnReported(uint64_t incarnation, uint64_t attempt) {
  const auto found = workers_.find(incarnation);
  if (found != workers_.end()) found->second.room += found->second.running.erase(attempt);
}

void TaskWorkerTable::Retire(uint64_t incarnation) {
  if (!std::exchange(workers_[incarnation].retired, true)) eligible_.clear();
}

void TaskWorkerTable::BeginRound(Nanos span) {
  age_ += span;
  just_gone_.clear();
  for (auto& [incarnation, worker] : workers_) {
    const WorkerRegistry::Entry* registered = registry_.Find(incarnation);
    if (registered == nullptr) just_gone_.insert(incarnation);
    if (registered == nullptr || worker.rpc.dropped.stop_requested()) Answer(worker, CallerGone());
    if (registered != nullptr && registered->lame_duck) Retire(incarnation);
    worker.wanted.clear();
    worker.has_suspect = false;
  }
  for (uint64_t incarnation : just_gone_) workers_.erase(incarnation);
  if (!just_gone_.empty()) eligible_.clear();
}

// A restarted master has yet to hear from the workers that were in no session.
bool TaskWorkerTable::IsAlive(uint64_t incarnation) const {
  return registry_.Find(incarnation) != nullptr ||
         (age_ < kReconnectTime + registry_.timeout() && !just_gone_.contains(incarnation));
}

Job::AttemptState TaskWorkerTable::ReviewAttempt(const Job::Turn& turn) {
  const auto found = workers_.find(turn.incarnation());
  if (found == workers_.end())
    return IsAlive(turn.incarnation()) ? Job::AttemptState::kRunning
                                       : Job::AttemptState::kWorkerDied;
  TaskWorker& worker = found->second;
  if (worker.reply && !worker.running.contains(turn.attempt()) &&
      !worker.ended.contains(turn.attempt())) {
    return Job::AttemptState::kLost;
  }
  worker.wanted.insert(turn.attempt());
  worker.has_suspect |= turn.suspect();
  return Job::AttemptState::kRunning;
}

const std::vector<TaskWorker*>& TaskWorkerTable::EligibleFor(const v1::Job& job) {
  const auto [entry, is_new] = eligible_.try_emplace(job.id());
  if (!is_new) return entry->second;
  const DeviceFilters filters =
      DeviceFilters::Parse(job.spec().filters()).value_or(DeviceFilters());
  for (auto& [incarnation, worker] : workers_) {
    const WorkerRegistry::Entry& registered = *registry_.Find(incarnation);
    if (!worker.retired && HasOp(registered, job.dataset().source(), v1::OpSignature::SOURCE) &&
        (!job.spec().has_output() ||
         HasOp(registered, job.spec().output().sink(), v1::OpSignature::SINK)) &&
        !filters.Select(registered.worker, worker.name).devices().empty()) {
      entry->second.push_back(&worker);
    }
  }
  return entry->second;
}

void TaskWorkerTable::WithdrawHandouts() {
  for (auto& [incarnation, worker] : workers_) {
    for (const auto& handout : worker.response.handouts())
      worker.room += handout.assignments_size();
    worker.response.Clear();
  }
}

void TaskWorkerTable::EndRound(Instant now, const std::function<bool(uint64_t)>& is_running) {
  absl::erase_if(eligible_, [&](const auto& entry) { return !is_running(entry.first); });
  for (auto& [incarnation, worker] : workers_) {
    if (!worker.reply) continue;
    v1::PullTasksResponse& response = worker.response;
    for (uint64_t attempt : worker.running) {
      if (!worker.wanted.contains(attempt)) response.add_unwanted_attempts(attempt);
    }
    for (uint64_t job : worker.jobs) {
      if (!is_running(job)) response.add_ended_jobs(job);
    }
    const bool has_updates = !response.handouts().empty() ||
                             !response.unwanted_attempts().empty() ||
                             !response.ended_jobs().empty();
    if (has_updates || now >= std::min(worker.rpc.deadline, worker.rpc.now + kMaxPullWait)) {
      Answer(worker, std::exchange(response, {}));
    }
  }
}

void TaskWorkerTable::Shutdown() {
  for (auto& [incarnation, worker] : workers_) Answer(worker, MasterStopping());
}

}  // namespace tensorferry
