#include "jobs/master/scheduler.h"

#include <algorithm>
#include <optional>
#include <set>

#include "base/limits.h"

namespace tensorferry {
namespace {

// A worker that fails every task at once must not open them all.
constexpr size_t kMaxWaiting = 256;
constexpr Nanos kSuspectIsolation = std::chrono::seconds(3);

// The turns of one consumer, or of a batch job's sinks. Each worker has separate task slots for
// each queue, so a slow consumer cannot block the others.
struct ConsumerQueue {
  uint64_t consumer = 0;
  uint64_t limit = 0;  // It takes only turns below this.
  size_t max_open = SIZE_MAX;
  size_t open = 0;
  std::set<uint64_t> waiting = {};
  absl::flat_hash_map<uint64_t, uint32_t> running = {};  // By incarnation.
};

// One round's assignments for one job.
class Scheduler {
 public:
  Scheduler(Job& job, const std::vector<TaskWorker*>& eligible) : job_(job), eligible_(eligible) {
    const v1::JobProgress& progress = job.progress();
    if (job.spec().has_output()) queues_[0] = {0, job.turns()};
    for (const auto& [id, consumer] : progress.consumers()) {
      if (!consumer.ended()) queues_[id] = {id, consumer.limit(), consumer.max_tasks()};
    }
    const size_t share = kMaxTasksOfWorker / std::max<size_t>(queues_.size(), 1);
    slots_ = std::clamp<size_t>(share, 1, job.spec().tasks_per_worker());
    for (const auto& [number, turn] : progress.open()) {
      const auto queue = queues_.find(turn.consumer());
      if (queue == queues_.end()) {
        without_consumer_.insert(number);
        continue;
      }
      ++queue->second.open;
      if (turn.attempt() == 0) queue->second.waiting.insert(number);
      if (Job::IsRunning(turn)) ++queue->second.running[turn.incarnation()];
    }
  }

  // One turn for each queue at a time, the emptiest first, so that consumers get equal shares.
  void Run() {
    std::vector<ConsumerQueue*> queues;
    queues.reserve(queues_.size());
    for (auto& [id, queue] : queues_) queues.push_back(&queue);
    std::stable_sort(queues.begin(), queues.end(),
                     [](ConsumerQueue* a, ConsumerQueue* b) { return a->open < b->open; });
    while (!queues.empty()) {
      std::vector<ConsumerQueue*> served;
      for (ConsumerQueue* queue : queues) {
        if (ServeOnce(*queue)) served.push_back(queue);
      }
      queues = std::move(served);
    }
  }

 private:
  bool ServeOnce(ConsumerQueue& queue) {
    const bool takes_more =
        queue.open < queue.max_open &&
        (job_.progress().next_turn() < queue.limit || !without_consumer_.empty());
    if (!takes_more && queue.waiting.empty()) return false;
    TaskWorker* best = nullptr;
    uint64_t number = 0;
    for (TaskWorker* worker : eligible_) {
      if (!worker->can_take_task() ||
          (best != nullptr && best->wanted.size() <= worker->wanted.size()))
        continue;
      if (const std::optional<uint64_t> choice = Choose(queue, *worker)) {
        best = worker;
        number = *choice;
      }
    }
    if (best == nullptr) return false;
    best->AddAssignment(job_.info(),
                        job_.Assign(number, queue.consumer, best->incarnation, best->name));
    best->has_suspect |= job_.progress().open().at(number).suspect();
    ++queue.running[best->incarnation];
    if (queue.waiting.erase(number) == 0) ++queue.open;
    without_consumer_.erase(number);
    return true;
  }

  std::optional<uint64_t> Choose(const ConsumerQueue& queue, const TaskWorker& worker) const {
    const auto running = queue.running.find(worker.incarnation);
    if ((running != queue.running.end() && running->second >= slots_) ||
        !job_.MayDeliver(worker.incarnation, queue.consumer)) {
      return std::nullopt;
    }
    for (uint64_t number : queue.waiting) {
      if (MayRun(worker, number)) return number;
    }
    if (queue.open >= queue.max_open) return std::nullopt;
    for (uint64_t number : without_consumer_) {
      if (number < queue.limit && MayRun(worker, number)) return number;
    }
    const uint64_t next = job_.progress().next_turn();
    if (next >= queue.limit || queue.waiting.size() >= kMaxWaiting) return std::nullopt;
    return next;
  }

  bool MayRun(const TaskWorker& worker, uint64_t number) const {
    const Job::Turn& turn = job_.progress().open().at(number);
    // Suspects are kept apart, or a task that kills workers would fail the same other task each
    // time.
    if (turn.suspect() && worker.has_suspect &&
        job_.age() - Nanos(turn.since_ns()) < kSuspectIsolation) {
      return false;
    }
    // The fault may be the worker's, so the others are tried first.
    const auto has_failed = [&](const TaskWorker* some) {
      return std::count(turn.failed_on().begin(), turn.failed_on().end(), some->name) > 0;
    };
    return !has_failed(&worker) || (job_.workers_had_time_to_reconnect() &&
                                    std::all_of(eligible_.begin(), eligible_.end(), has_failed));
  }

  Job& job_;
  const std::vector<TaskWorker*>& eligible_;
  std::map<uint64_t, ConsumerQueue> queues_;  // By consumer.
  std::set<uint64_t> without_consumer_;
  size_t slots_ = 0;  // On each worker, for each queue.
};

}  // namespace

void AssignTasks(Job& job, const std::vector<TaskWorker*>& eligible) {
  if (job.begun()) Scheduler(job, eligible).Run();
}

}  // namespace tensorferry
