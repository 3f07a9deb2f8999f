#include "jobs/master/task_worker_table.h"

#include <algorithm>

#include "control/sessions/session_config.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {
namespace {

constexpr Nanos kLongestPull = std::chrono::seconds(5);

bool Has(const WorkerRegistry::Entry& worker, const v1::OpUse& use, v1::OpSignature::Kind kind) {
  return IsFileOp(use.op()) ||
         std::any_of(worker.ops.begin(), worker.ops.end(), [&](const v1::OpSignature& op) {
           return op.name() == use.op() && op.kind() == kind;
         });
}

void Answer(TaskWorker& hand, absl::StatusOr<v1::PullTasksResponse> response) {
  if (hand.reply) std::exchange(hand.reply, nullptr)(std::move(response));
}

}  // namespace

void TaskWorker::Give(const v1::Job& job, v1::Assignment assignment) {
  auto& handouts = *response.mutable_handouts();
  if (handouts.empty() || handouts.rbegin()->job().id() != job.id()) {
    *handouts.Add()->mutable_job() = job;
  }
  wanted.insert(assignment.attempt());
  *handouts.rbegin()->add_assignments() = std::move(assignment);
  --room;
}

void TaskWorkerTable::Pull(const WorkerRegistry::Entry& worker, const v1::PullTasksRequest& request,
                           const CallTimes& times, const Reply<v1::PullTasksResponse>& reply) {
  const auto [entry, is_new] = hands_.try_emplace(worker.worker.incarnation());
  if (is_new) fit_.clear();
  TaskWorker& hand = entry->second;
  Answer(hand, v1::PullTasksResponse());  // One that its caller has given up on.
  hand.incarnation = entry->first;
  hand.name = worker.worker.name();
  hand.reply = reply;
  hand.times = times;
  hand.running = {request.running().begin(), request.running().end()};
  hand.ended = {request.ended().begin(), request.ended().end()};
  hand.room = std::min<size_t>(request.room(), kMaxTasksOfWorker);
  hand.jobs.assign(request.jobs().begin(), request.jobs().end());
}

void TaskWorkerTable::OnReported(uint64_t incarnation, uint64_t attempt) {
  const auto found = hands_.find(incarnation);
  if (found != hands_.end()) found->second.room += found->second.running.erase(attempt);
}

void TaskWorkerTable::Retire(uint64_t incarnation) {
  if (!std::exchange(hands_[incarnation].retired, true)) fit_.clear();
}

void TaskWorkerTable::BeginRound(Nanos span) {
  age_ += span;
  just_gone_.clear();
  for (auto& [incarnation, hand] : hands_) {
    const WorkerRegistry::Entry* worker = registry_.Find(incarnation);
    if (worker == nullptr) just_gone_.insert(incarnation);
    if (worker == nullptr || hand.times.dropped.stop_requested()) Answer(hand, CallerGone());
    if (worker != nullptr && worker->lame_duck) Retire(incarnation);
    hand.wanted.clear();
    hand.has_suspect = false;
  }
  for (uint64_t incarnation : just_gone_) hands_.erase(incarnation);
  if (!just_gone_.empty()) fit_.clear();
}

// A restarted master has yet to hear from the workers that were in no session.
bool TaskWorkerTable::IsAlive(uint64_t incarnation) const {
  return registry_.Find(incarnation) != nullptr ||
         (age_ < kReconnectTime + registry_.timeout() && !just_gone_.contains(incarnation));
}

Job::Fate TaskWorkerTable::FateOf(const Job::Turn& turn) {
  const auto found = hands_.find(turn.incarnation());
  if (found == hands_.end())
    return IsAlive(turn.incarnation()) ? Job::Fate::kRuns : Job::Fate::kDied;
  TaskWorker& hand = found->second;
  if (hand.reply && !hand.running.contains(turn.attempt()) &&
      !hand.ended.contains(turn.attempt())) {
    return Job::Fate::kLost;
  }
  hand.wanted.insert(turn.attempt());
  hand.has_suspect |= turn.suspect();
  return Job::Fate::kRuns;
}

const std::vector<TaskWorker*>& TaskWorkerTable::FitFor(const v1::Job& job) {
  const auto [entry, is_new] = fit_.try_emplace(job.id());
  if (!is_new) return entry->second;
  const DeviceFilters filters =
      DeviceFilters::Parse(job.spec().filters()).value_or(DeviceFilters());
  for (auto& [incarnation, hand] : hands_) {
    const WorkerRegistry::Entry& worker = *registry_.Find(incarnation);
    if (!hand.retired && Has(worker, job.dataset().source(), v1::OpSignature::SOURCE) &&
        (!job.spec().has_output() ||
         Has(worker, job.spec().output().sink(), v1::OpSignature::SINK)) &&
        !filters.Select(worker.worker, hand.name).devices().empty()) {
      entry->second.push_back(&hand);
    }
  }
  return entry->second;
}

// The next round finds them lost.
void TaskWorkerTable::WithdrawHandouts() {
  for (auto& [incarnation, hand] : hands_) {
    for (const auto& handout : hand.response.handouts()) hand.room += handout.assignments_size();
    hand.response.Clear();
  }
}

void TaskWorkerTable::EndRound(Instant now, const std::function<bool(uint64_t)>& is_running) {
  absl::erase_if(fit_, [&](const auto& entry) { return !is_running(entry.first); });
  for (auto& [incarnation, hand] : hands_) {
    if (!hand.reply) continue;
    v1::PullTasksResponse& response = hand.response;
    for (uint64_t attempt : hand.running) {
      if (!hand.wanted.contains(attempt)) response.add_unwanted_attempts(attempt);
    }
    for (uint64_t job : hand.jobs) {
      if (!is_running(job)) response.add_ended_jobs(job);
    }
    const bool has_news = !response.handouts().empty() || !response.unwanted_attempts().empty() ||
                          !response.ended_jobs().empty();
    if (has_news || now >= std::min(hand.times.deadline, hand.times.now + kLongestPull)) {
      Answer(hand, std::exchange(response, {}));
    }
  }
}

void TaskWorkerTable::Shutdown() {
  for (auto& [incarnation, hand] : hands_) Answer(hand, MasterStopping());
}

}  // namespace tensorferry
