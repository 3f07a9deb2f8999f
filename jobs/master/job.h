#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "jobs/master/task_list.h"

namespace tensorferry {

// One job's progress at the master, and the rules by which it changes. proto/jobs.proto explains
// turns. Not thread-safe. It has no clock of its own.
class Job {
 public:
  using Turn = v1::JobProgress::Turn;
  using Consumer = v1::JobProgress::Consumer;
  enum class Fate : uint8_t { kRuns, kLost, kDied };
  // How soon the changes must be stored.
  enum class Unsaved : uint8_t { kNothing, kEventually, kBeforeAnswering };

  static constexpr int kMaxFailures = 3;

  static bool IsRunning(const Turn& turn) { return turn.attempt() != 0 && !turn.delivered(); }

  // `wait_limit` is how long the master takes to notice a death.
  Job(Record head, Nanos wait_limit) : head_(std::move(head)), wait_limit_(wait_limit) {}
  // Takes back its other records, in order.
  void Restore(const v1::StoredRecord& record);
  // A running job needs it.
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
  // Whether its workers have had time to find a restarted master.
  bool settled() const { return age() >= settled_at_; }
  Nanos age() const { return Nanos(progress_.age_ns()); }
  v1::JobStatus Describe(bool brief) const;

  // What workers and consumers say.
  void Hear(const v1::AttemptReport& report);
  absl::Status Hear(const v1::ConsumeJobRequest& request, const std::string& worker);
  absl::StatusOr<v1::ConsumeJobResponse> AnswerFor(uint64_t consumer) const;

  // The dispatcher's round, in order.
  void Advance(Nanos span);
  void ReviewConsumers(const std::function<bool(uint64_t incarnation)>& is_alive);
  void ReviewAttempts(const std::function<Fate(const Turn&)>& fate_of);
  // Whether that worker has not just failed to reach that consumer.
  bool MayDeliver(uint64_t incarnation, uint64_t consumer) const;
  // `number` is a waiting turn's, or the next.
  v1::Assignment Assign(uint64_t number, uint64_t consumer, uint64_t incarnation,
                        const std::string& worker);
  void EndIdleConsumers();
  void set_obstacle(std::string obstacle) { obstacle_ = std::move(obstacle); }

  void End(v1::JobProgress::State state, const std::string& error = "");
  // Of a batch job that is complete.
  StoredDataset MakeOutput() const;

  Unsaved unsaved() const { return unsaved_; }
  void AddChangesTo(Transaction& transaction) const;
  void OnSaved();

 private:
  // A worker cannot reach a consumer.
  struct Outage {
    Nanos since;
    Nanos next_try;
  };
  // Of a consumer that some worker has failed to reach.
  struct Reach {
    std::map<uint64_t, Outage> outages;  // By incarnation.
    std::optional<Nanos> lost_since;     // Unset once something has arrived again.
    std::string error;
    bool given_up = false;
  };

  uint64_t IndexOf(uint64_t number) const;
  uint32_t EpochOf(uint64_t number) const { return number / info().dataset().tasks(); }
  Turn* FindTurn(uint64_t number);
  v1::WorkerHistory& HistoryOf(const std::string& worker);
  std::string WaitingFor() const;
  absl::Status Attach(const v1::ConsumeJobRequest& request, const std::string& worker);
  void Detach(uint64_t consumer);
  // Books the time of its attempt, if that is running.
  void StopClock(Turn& turn);
  void Requeue(Turn& turn);
  void Finish(uint64_t number, uint64_t elements);
  void OnUndelivered(Turn& turn, const std::string& error);
  void OnReached(const Turn& turn);
  void Fail(uint64_t number, const std::string& error);
  void Touch(Unsaved unsaved) { unsaved_ = std::max(unsaved_, unsaved); }

  Record head_;
  Nanos wait_limit_;
  std::shared_ptr<const StoredDataset> dataset_;
  v1::JobProgress progress_;
  std::vector<v1::SkippedTask> skipped_;    // The first ones.
  std::vector<uint32_t> skipped_by_batch_;  // All, which the output must leave out.
  Unsaved unsaved_ = Unsaved::kNothing;
  std::vector<Record> unsaved_skips_;

  std::map<uint64_t, Reach> reaches_;  // By consumer.
  std::set<uint64_t> starving_;        // Consumers, since the last round.
  Nanos settled_at_ = {};
  std::string obstacle_;
  uint64_t first_open_turn_ = 0;
  int failures_logged_ = 0;
};

}  // namespace tensorferry
