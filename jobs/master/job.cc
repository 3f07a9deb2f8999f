#include "jobs/master/job.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"

#include "base/limits.h"
#include "base/log.h"
#include "base/system.h"
#include "control/rpc/protocol.h"
#include "jobs/specs.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;
using enum Job::Unsaved;

constexpr int kMaxFailures = 3;
constexpr size_t kMaxSkipsDescribed = 1000;
constexpr size_t kMaxHistories = 10'000;
constexpr int kMaxFailuresLogged = 100;
// A consumer is dropped once it has not called for the heartbeat timeout plus this.
constexpr Nanos kConsumerGrace = 5s;
constexpr Nanos kRedeliverAfter = 2s;

}  // namespace

uint64_t Job::IndexOf(uint64_t number) const {
  const uint64_t tasks = info().dataset().tasks();
  if (spec().order_case() != v1::JobSpec::kShuffleSeed) return number % tasks;
  return ShuffledIndex(number % tasks, tasks, spec().shuffle_seed(), EpochOf(number));
}

Job::Turn* Job::FindTurn(uint64_t number) {
  const auto found = progress_.mutable_open()->find(number);
  return found == progress_.mutable_open()->end() ? nullptr : &found->second;
}

v1::WorkerHistory& Job::HistoryOf(const std::string& worker) {
  auto& workers = *progress_.mutable_workers();
  return workers[workers.size() < kMaxHistories || workers.count(worker) != 0 ? worker : "others"];
}

bool Job::begun() const {
  return spec().has_output() || progress_.next_turn() > 0 ||
         progress_.consumers().size() >= spec().min_consumers();
}

// Workers.

v1::Assignment Job::Assign(uint64_t number, uint64_t consumer, uint64_t incarnation,
                           const std::string& worker) {
  progress_.set_next_turn(std::max(progress_.next_turn(), number + 1));
  Turn& turn = (*progress_.mutable_open())[number];
  turn.set_consumer(consumer);
  turn.set_attempt(RandomId());
  turn.set_incarnation(incarnation);
  turn.set_worker(worker);
  turn.set_since_ns(progress_.age_ns());
  v1::WorkerHistory& history = HistoryOf(worker);
  history.set_assigned(history.assigned() + 1);
  MarkUnsaved(kBeforeAnswering);  // Or a restarted master could give it to a second consumer.

  v1::Assignment assignment;
  assignment.set_attempt(turn.attempt());
  assignment.set_turn(number);
  assignment.set_index(IndexOf(number));
  assignment.set_epoch(EpochOf(number));
  Task task = dataset_->At(assignment.index());
  assignment.set_name(std::move(task.name));
  assignment.set_start(task.start);
  assignment.set_stop(task.stop);
  assignment.set_first_element(turn.taken());
  assignment.set_consumer(consumer);
  if (consumer != 0) assignment.set_consumer_worker(progress_.consumers().at(consumer).worker());
  return assignment;
}

void Job::OnReport(const v1::AttemptReport& report) {
  Turn* turn = FindTurn(report.turn());
  if (turn == nullptr || !IsRunning(*turn) || turn->attempt() != report.attempt()) return;
  const std::string error = Printable(report.error().substr(0, kMaxTaskErrorSize));
  switch (report.outcome()) {
    case v1::AttemptReport::FINISHED: {
      v1::WorkerHistory& history = HistoryOf(turn->worker());
      history.set_finished(history.finished() + 1);
      OnReached(*turn);
      RecordBusyTime(*turn);
      turn->set_delivered(true);
      if (spec().has_output()) Finish(report.turn(), report.elements());
      return;
    }
    case v1::AttemptReport::FAILED:
      return Fail(report.turn(), error);
    case v1::AttemptReport::UNDELIVERED:
      return OnUndelivered(*turn, error);
    default:
      return Requeue(*turn);
  }
}

void Job::ReviewAttempts(const std::function<AttemptState(const Turn&)>& state_of) {
  std::vector<uint64_t> orphans;
  for (auto& [number, turn] : *progress_.mutable_open()) {
    const AttemptState state = IsRunning(turn) ? state_of(turn) : AttemptState::kRunning;
    if (state == AttemptState::kLost) Requeue(turn);
    if (state == AttemptState::kWorkerDied) orphans.push_back(number);
  }
  for (uint64_t number : orphans) {
    if (!running()) return;
    FindTurn(number)->set_suspect(true);  // It may be what killed the worker.
    Fail(number, "the worker died");
  }
}

void Job::RecordBusyTime(Turn& turn) {
  if (IsRunning(turn)) {
    v1::WorkerHistory& history = HistoryOf(turn.worker());
    history.set_busy_ns(history.busy_ns() + progress_.age_ns() - turn.since_ns());
  }
  turn.set_since_ns(progress_.age_ns());
  MarkUnsaved(kEventually);
}

void Job::Requeue(Turn& turn) {
  RecordBusyTime(turn);
  turn.set_attempt(0);
  turn.set_delivered(false);
}

void Job::Finish(uint64_t number, uint64_t elements) {
  RecordBusyTime(*FindTurn(number));
  progress_.mutable_open()->erase(number);
  progress_.set_finished(progress_.finished() + 1);
  progress_.set_elements(progress_.elements() + elements);
  MarkUnsaved(kBeforeAnswering);
}

// The task is not to blame. The consumer may have died, which a worker notices before the master.
void Job::OnUndelivered(Turn& turn, const std::string& error) {
  const uint64_t consumer = turn.consumer();
  Reachability& reach = reachability_[consumer];
  reach.OnFailed(turn.incarnation(), age());
  reach.error = absl::StrCat(turn.worker(), " cannot reach a consumer: ", error);
  Requeue(turn);

  const auto may_arrive = [&](const auto& entry) {
    const Turn& other = entry.second;
    return other.consumer() == consumer && other.attempt() != 0 &&
           !reach.outages.contains(other.incarnation());
  };
  if (age() - *reach.lost_since > 2 * heartbeat_timeout_ + 1s) {
    reach.given_up |= std::none_of(progress_.open().begin(), progress_.open().end(), may_arrive);
  }
}

void Job::OnReached(const Turn& turn) {
  const auto found = reachability_.find(turn.consumer());
  if (found == reachability_.end()) return;
  found->second.lost_since.reset();
  if (IsRunning(turn)) found->second.outages.erase(turn.incarnation());
}

bool Job::MayDeliver(uint64_t incarnation, uint64_t consumer) const {
  const auto reach = reachability_.find(consumer);
  return reach == reachability_.end() || reach->second.MayTry(incarnation, age());
}

void Job::Fail(uint64_t number, const std::string& error) {
  Turn& turn = *FindTurn(number);
  v1::WorkerHistory& history = HistoryOf(turn.worker());
  history.set_failed(history.failed() + 1);
  turn.add_failed_on(turn.worker());
  Requeue(turn);

  v1::SkippedTask skip;
  skip.set_index(IndexOf(number));
  skip.set_epoch(EpochOf(number));
  const std::string task = DescribeTask(skip.index(), dataset_->At(skip.index()));
  const std::string cause = absl::StrCat("on ", turn.worker(), ": ", error);
  if (failures_logged_ < kMaxFailuresLogged) {
    Log(LogLevel::kWarning, "in the job ", Quoted(spec().name()), ", ", task, " failed ", cause,
        ++failures_logged_ == kMaxFailuresLogged ? "; further failures are not logged" : "");
  }
  if (turn.failed_on_size() < kMaxFailures) return;
  progress_.mutable_open()->erase(number);
  if (!spec().skip_failed()) {
    return End(v1::JobProgress::FAILED,
               absl::StrCat(task, " failed ", kMaxFailures, " times, last ", cause));
  }

  const bool described = skipped_.size() < kMaxSkipsDescribed;
  if (described) {
    skip.set_description(task);
    skip.set_error(cause);
  }
  if (described || spec().has_output()) {
    auto record = NewRecord(info().id(), progress_.skipped());
    *record->mutable_skipped() = std::move(skip);
    Restore(*unsaved_skips_.emplace_back(std::move(record)));
  }
  progress_.set_skipped(progress_.skipped() + 1);
  MarkUnsaved(kBeforeAnswering);
}

// Consumers.

absl::Status Job::OnConsumerCall(const v1::ConsumeJobRequest& request, const std::string& worker) {
  if (spec().has_output()) {
    return absl::FailedPreconditionError("it is a batch job, whose elements go to its sink");
  }
  if (!running()) return absl::OkStatus();
  const uint64_t id = request.consumer();
  if (progress_.consumers().count(id) == 0) {
    if (request.attached() || request.leaving()) return absl::OkStatus();
    FERRY_RETURN_IF_ERROR(Attach(request, worker));
  }
  progress_.mutable_consumers()->at(id).set_heard_ns(progress_.age_ns());
  for (const v1::ConsumeJobRequest::Position& position : request.positions()) {
    Turn* turn = FindTurn(position.turn());
    if (turn == nullptr || turn->consumer() != id) continue;
    if (position.taken() > turn->taken()) {
      turn->set_taken(position.taken());
      OnReached(*turn);
      MarkUnsaved(kEventually);
    }
    if (position.finished_by() == 0) continue;
    if (IsRunning(*turn) && turn->attempt() == position.finished_by()) {
      // The consumer has the attempt's end before the worker has reported it.
      v1::AttemptReport report;
      report.set_turn(position.turn());
      report.set_attempt(turn->attempt());
      OnReport(report);
    }
    Finish(position.turn(), position.taken());
  }
  if (request.starving()) starving_.insert(id);
  if (request.leaving()) Detach(id);
  return absl::OkStatus();
}

absl::Status Job::Attach(const v1::ConsumeJobRequest& request, const std::string& worker) {
  if (request.consumer() == 0 || request.max_tasks() < 1 ||
      request.max_tasks() > kMaxTasksOfConsumer) {
    return Invalid("a consumer needs a random id, and room for 1 to ", kMaxTasksOfConsumer,
                   " tasks");
  }
  FERRY_RETURN_IF_ERROR(CheckCount("consumers", progress_.consumers().size() + 1, kMaxConsumers));
  auto& consumer = (*progress_.mutable_consumers())[request.consumer()];
  consumer.set_worker(worker);
  consumer.set_incarnation(request.caller().incarnation());
  consumer.set_max_tasks(request.max_tasks());
  consumer.set_limit(info().dataset().tasks() * std::min(request.epochs(), spec().epochs()));
  MarkUnsaved(kBeforeAnswering);
  return absl::OkStatus();
}

void Job::Detach(uint64_t consumer) {
  for (auto& [number, turn] : *progress_.mutable_open()) {
    if (turn.consumer() != consumer) continue;
    Requeue(turn);
    turn.set_consumer(0);
  }
  progress_.mutable_consumers()->erase(consumer);
  progress_.set_last_consumed_ns(progress_.age_ns());
  reachability_.erase(consumer);
  MarkUnsaved(kBeforeAnswering);
}

void Job::ReviewConsumers(const std::function<bool(uint64_t)>& is_alive) {
  std::vector<uint64_t> gone;
  for (const auto& [id, consumer] : progress_.consumers()) {
    const bool silent = age() - Nanos(consumer.heard_ns()) > heartbeat_timeout_ + kConsumerGrace;
    if (!silent && is_alive(consumer.incarnation())) continue;
    Log(consumer.ended() ? LogLevel::kInfo : LogLevel::kWarning, "the job ", Quoted(spec().name()),
        " has lost its consumer on ", consumer.worker());
    gone.push_back(id);
  }
  for (uint64_t id : gone) Detach(id);

  // A link can fail after a send succeeded but before its receive did. The consumer then starves.
  for (auto& [number, turn] : *progress_.mutable_open()) {
    const bool overdue = age() - Nanos(turn.since_ns()) > kRedeliverAfter;
    if (turn.delivered() && overdue && starving_.contains(turn.consumer())) Requeue(turn);
  }
  starving_.clear();

  const absl::Duration lease = absl::Milliseconds(spec().lease_ms());
  if (spec().has_output() || !progress_.consumers().empty() || complete() ||
      absl::Nanoseconds(progress_.age_ns() - progress_.last_consumed_ns()) < lease) {
    return;
  }
  End(v1::JobProgress::COLLECTED,
      absl::StrCat("nobody consumed it for ", absl::FormatDuration(lease),
                   " (its option `lease`)"));
}

// A consumer with nothing left ends without waiting for the others, which may be ranks of the same
// program that are waiting for it.
void Job::EndIdleConsumers() {
  absl::flat_hash_set<uint64_t> busy;
  uint64_t first_free = first_open_turn_ = progress_.next_turn();
  for (const auto& [number, turn] : progress_.open()) {
    busy.insert(turn.consumer());
    first_open_turn_ = std::min(first_open_turn_, number);
    if (turn.consumer() == 0) first_free = std::min(first_free, number);
  }
  for (auto& [id, consumer] : *progress_.mutable_consumers()) {
    if (consumer.ended() || busy.contains(id) || first_free < consumer.limit()) continue;
    consumer.set_ended(true);
    MarkUnsaved(kBeforeAnswering);
  }
}

absl::StatusOr<v1::ConsumeJobResponse> Job::AnswerFor(uint64_t consumer) const {
  v1::ConsumeJobResponse response;
  response.set_ended(true);
  if (progress_.state() == v1::JobProgress::SUCCEEDED) return response;
  if (!running()) return absl::AbortedError(progress_.error());
  const auto found = progress_.consumers().find(consumer);
  if (found == progress_.consumers().end()) {
    return absl::AbortedError("the master took this consumer for dead, and gave its tasks away");
  }
  // This error makes the consumer leave, and the others then get its tasks.
  const auto reach = reachability_.find(consumer);
  if (reach != reachability_.end() && reach->second.given_up)
    return absl::AbortedError(reach->second.error);
  response.set_ended(found->second.ended());
  response.set_first_open_turn(first_open_turn_);
  response.set_waiting_for(WaitingFor());
  return response;
}

// The job as a whole.

void Job::Advance(Nanos span) { progress_.set_age_ns(progress_.age_ns() + span.count()); }

void Job::End(v1::JobProgress::State state, const std::string& error) {
  for (auto& [number, turn] : *progress_.mutable_open()) RecordBusyTime(turn);
  progress_.clear_open();
  progress_.clear_consumers();
  progress_.set_state(state);
  progress_.set_ended_unix_ms(absl::ToUnixMillis(absl::Now()));
  if (state == v1::JobProgress::FAILED) progress_.set_error("the job failed: " + error);
  if (state == v1::JobProgress::CANCELLED) progress_.set_error("the job was cancelled");
  if (state == v1::JobProgress::COLLECTED) progress_.set_error("the job was collected: " + error);
  if (!error.empty()) Log(LogLevel::kWarning, Quoted(spec().name()), ": ", progress_.error());
  dataset_ = nullptr;
  reachability_.clear();
  MarkUnsaved(kBeforeAnswering);
}

std::string Job::WaitingFor() const {
  if (!running()) return "";
  if (!blocked_reason_.empty()) return blocked_reason_;
  if (!spec().has_output() && progress_.consumers().empty()) return "it has no consumer";
  if (!begun()) {
    return absl::StrCat("it has ", progress_.consumers().size(), " of the ", spec().min_consumers(),
                        " consumers that it waits for");
  }
  for (const auto& [consumer, reach] : reachability_) {
    if (reach.lost_since) return reach.error;
  }
  return "";
}

v1::JobStatus Job::Describe(bool brief) const {
  v1::JobStatus status;
  *status.mutable_job() = info();
  v1::JobProgress& progress = *status.mutable_progress();
  progress.set_state(progress_.state());
  progress.set_error(progress_.error());
  progress.set_age_ns(progress_.age_ns());
  progress.set_finished(progress_.finished());
  progress.set_skipped(progress_.skipped());
  progress.set_elements(progress_.elements());
  status.set_open(progress_.open().size());
  for (const auto& [id, consumer] : progress_.consumers()) status.add_consumers(consumer.worker());
  status.set_waiting_for(WaitingFor());
  if (brief) return status;
  *progress.mutable_workers() = progress_.workers();
  status.mutable_skipped()->Add(skipped_.begin(), skipped_.end());
  return status;
}

// Storage.

void Job::Restore(const v1::StoredRecord& record) {
  if (record.has_progress()) {
    progress_ = record.progress();
    reconnected_by_ = age() + 2 * kReconnectTime;
    for (auto& [id, consumer] : *progress_.mutable_consumers())
      consumer.set_heard_ns(progress_.age_ns());
  }
  if (!record.has_skipped()) return;
  if (skipped_.size() < kMaxSkipsDescribed) skipped_.push_back(record.skipped());
  if (spec().has_output()) skipped_by_batch_.push_back(record.skipped().index());
}

void Job::AddChangesTo(Transaction& transaction) const {
  auto record = NewRecord(info().id());
  *record->mutable_progress() = progress_;
  transaction.records.push_back(std::move(record));
  transaction.records.insert(transaction.records.end(), unsaved_skips_.begin(),
                             unsaved_skips_.end());
}

void Job::OnSaved() {
  unsaved_ = kNothing;
  unsaved_skips_.clear();
}

}  // namespace tensorferry
