#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/clock.h"
#include "jobs/master/task_list.h"

namespace tensorferry {

// Which workers have failed to deliver to one consumer, and when each may try again. Its Job owns
// it, and does not store it. Workers are named by incarnation, and times are the job's age.
struct Reachability {
  struct Outage {
    Nanos since;
    Nanos next_try = {};
  };

  // The pause before the next try is as long as the outage has lasted, within these bounds.
  static constexpr Nanos kMinPause = std::chrono::milliseconds(250);
  static constexpr Nanos kMaxPause = std::chrono::seconds(30);

  void OnFailed(uint64_t worker, Nanos now) {
    if (!lost_since) lost_since = now;
    Outage& outage = outages.try_emplace(worker, Outage{now}).first->second;
    outage.next_try = now + std::clamp(now - outage.since, kMinPause, kMaxPause);
  }
  bool MayTry(uint64_t worker, Nanos now) const {
    const auto outage = outages.find(worker);
    return outage == outages.end() || now >= outage->second.next_try;
  }

  std::map<uint64_t, Outage> outages;
  std::optional<Nanos> lost_since;  // Unset once something has arrived again.
  std::string error;                // The latest failure's.
  bool given_up = false;            // No worker can reach the consumer, so it must leave.
};

// One job's progress at the master, and the rules by which it changes. A turn is one task in one
// epoch, and an attempt is one run of a turn on a worker. JobTable owns it. Not thread-safe. Its
// only clock is its age, which the dispatcher advances.
class Job {
 public:
  using Turn = v1::JobProgress::Turn;
  // An attempt is lost if its worker is alive but does not have it.
  enum class AttemptState : uint8_t { kRunning, kLost, kWorkerDied };
  // How soon the changes must be stored.
  enum class Unsaved : uint8_t { kNothing, kEventually, kBeforeAnswering };

  static bool IsRunning(const Turn& turn) { return turn.attempt() != 0 && !turn.delivered(); }

  Job(Record head, Nanos heartbeat_timeout)
      : head_(std::move(head)), heartbeat_timeout_(heartbeat_timeout) {}
  // Applies one of the job's later records. Call it in the journal's order.
  void Restore(const v1::StoredRecord& record);
  void set_dataset(std::shared_ptr<const StoredDataset> dataset) { dataset_ = std::move(dataset); }

  const Record& head() const { return head_; }
  const v1::Job& info() const { return head_->job(); }
  const v1::JobSpec& spec() const { return info().spec(); }
  const v1::JobProgress& progress() const { return progress_; }
  bool running() const { return progress_.state() == v1::JobProgress::RUNNING; }
  uint64_t turns() const { return info().dataset().tasks() * spec().epochs(); }
  bool complete() const { return progress_.next_turn() == turns() && progress_.open().empty(); }
  // Whether it has had as many consumers as it waits for.
  bool begun() const;
  // False for a short while after the master has restarted.
  bool workers_had_time_to_reconnect() const { return age() >= reconnected_by_; }
  Nanos age() const { return Nanos(progress_.age_ns()); }
  v1::JobStatus Describe(bool brief) const;

  // Calls from workers and consumers.
  void OnReport(const v1::AttemptReport& report);
  absl::Status OnConsumerCall(const v1::ConsumeJobRequest& request, const std::string& worker);
  absl::StatusOr<v1::ConsumeJobResponse> AnswerFor(uint64_t consumer) const;

  // The dispatcher calls these in each round, in this order.
  void Advance(Nanos span);
  void ReviewConsumers(const std::function<bool(uint64_t incarnation)>& is_alive);
  void ReviewAttempts(const std::function<AttemptState(const Turn&)>& state_of);
  // False while that worker must pause after failing to reach that consumer.
  bool MayDeliver(uint64_t incarnation, uint64_t consumer) const;
  // Starts an attempt at turn `number`, which is a waiting turn or the next new one.
  v1::Assignment Assign(uint64_t number, uint64_t consumer, uint64_t incarnation,
                        const std::string& worker);
  void EndIdleConsumers();
  void set_blocked_reason(std::string reason) { blocked_reason_ = std::move(reason); }

  void End(v1::JobProgress::State state, const std::string& error = "");
  // The indices of all the tasks that a batch job has skipped, which its output leaves out.
  const std::vector<uint32_t>& skipped_by_batch() const { return skipped_by_batch_; }

  Unsaved unsaved() const { return unsaved_; }
  void AddChangesTo(Transaction& transaction) const;
  void OnSaved();

 private:
  uint64_t IndexOf(uint64_t number) const;
  uint32_t EpochOf(uint64_t number) const { return number / info().dataset().tasks(); }
  Turn* FindTurn(uint64_t number);
  v1::WorkerHistory& HistoryOf(const std::string& worker);
  std::string WaitingFor() const;
  absl::Status Attach(const v1::ConsumeJobRequest& request, const std::string& worker);
  void Detach(uint64_t consumer);
  // Adds a running attempt's time to its worker's history, and restarts the turn's clock.
  void RecordBusyTime(Turn& turn);
  void Requeue(Turn& turn);
  void Finish(uint64_t number, uint64_t elements);
  void OnUndelivered(Turn& turn, const std::string& error);
  void OnReached(const Turn& turn);
  void Fail(uint64_t number, const std::string& error);
  void MarkUnsaved(Unsaved unsaved) { unsaved_ = std::max(unsaved_, unsaved); }

  Record head_;
  Nanos heartbeat_timeout_;
  std::shared_ptr<const StoredDataset> dataset_;
  v1::JobProgress progress_;
  std::vector<v1::SkippedTask> skipped_;  // The first ones, for Describe.
  std::vector<uint32_t> skipped_by_batch_;
  Unsaved unsaved_ = Unsaved::kNothing;
  std::vector<Record> unsaved_skips_;

  std::map<uint64_t, Reachability> reachability_;  // By consumer, once a delivery has failed.
  std::set<uint64_t> starving_;  // Consumers that have said so since the last round.
  Nanos reconnected_by_ = {};
  std::string blocked_reason_;
  uint64_t first_open_turn_ = 0;
  int failures_logged_ = 0;
};

}  // namespace tensorferry
