#include "jobs/master/scheduler.h"

#include <algorithm>
#include <optional>
#include <set>

#include "base/limits.h"

namespace tensorferry {
namespace {

// A worker that fails every task at once must not open them all.
constexpr size_t kMaxWaiting = 256;
constexpr Nanos kSuspectsKeptApart = std::chrono::seconds(3);

// Where turns go: to one consumer, or to a batch job's sinks. Each worker has its own places for
// each, so that a consumer that is behind holds up no other.
struct ConsumerQueue {
  uint64_t consumer = 0;
  uint64_t limit = 0;
  size_t max_open = SIZE_MAX;
  size_t open = 0;
  std::set<uint64_t> waiting = {};
  absl::flat_hash_map<uint64_t, uint32_t> running = {};  // By incarnation.
};

class Scheduler {
 public:
  Scheduler(Job& job, const std::vector<TaskWorker*>& fit) : job_(job), fit_(fit) {
    const v1::JobProgress& progress = job.progress();
    if (job.spec().has_output()) queues_[0] = {0, job.turns()};
    for (const auto& [id, consumer] : progress.consumers()) {
      if (!consumer.ended()) queues_[id] = {id, consumer.limit(), consumer.max_tasks()};
    }
    const size_t share = kMaxTasksOfWorker / std::max<size_t>(queues_.size(), 1);
    places_ = std::clamp<size_t>(share, 1, job.spec().tasks_per_worker());
    for (const auto& [number, turn] : progress.open()) {
      const auto queue = queues_.find(turn.consumer());
      if (queue == queues_.end()) {
        unbound_.insert(number);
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
    const bool takes_more = queue.open < queue.max_open &&
                            (job_.progress().next_turn() < queue.limit || !unbound_.empty());
    if (!takes_more && queue.waiting.empty()) return false;
    TaskWorker* best = nullptr;
    uint64_t number = 0;
    for (TaskWorker* hand : fit_) {
      if (!hand->can_take() || (best != nullptr && best->wanted.size() <= hand->wanted.size()))
        continue;
      if (const std::optional<uint64_t> choice = Choose(queue, *hand)) {
        best = hand;
        number = *choice;
      }
    }
    if (best == nullptr) return false;
    best->Give(job_.info(), job_.Assign(number, queue.consumer, best->incarnation, best->name));
    best->has_suspect |= job_.progress().open().at(number).suspect();
    ++queue.running[best->incarnation];
    if (queue.waiting.erase(number) == 0) ++queue.open;
    unbound_.erase(number);
    return true;
  }

  std::optional<uint64_t> Choose(const ConsumerQueue& queue, const TaskWorker& hand) const {
    const auto running = queue.running.find(hand.incarnation);
    if ((running != queue.running.end() && running->second >= places_) ||
        !job_.MayDeliver(hand.incarnation, queue.consumer)) {
      return std::nullopt;
    }
    for (uint64_t number : queue.waiting) {
      if (MayRun(hand, number)) return number;
    }
    if (queue.open >= queue.max_open) return std::nullopt;
    for (uint64_t number : unbound_) {
      if (number < queue.limit && MayRun(hand, number)) return number;
    }
    const uint64_t next = job_.progress().next_turn();
    if (next >= queue.limit || queue.waiting.size() >= kMaxWaiting) return std::nullopt;
    return next;
  }

  bool MayRun(const TaskWorker& hand, uint64_t number) const {
    const Job::Turn& turn = job_.progress().open().at(number);
    // Or a task that kills its worker would take the same innocent one along each time.
    if (turn.suspect() && hand.has_suspect &&
        job_.age() - Nanos(turn.since_ns()) < kSuspectsKeptApart) {
      return false;
    }
    // The fault may be the worker's, so the others are tried first.
    const auto has_failed = [&](const TaskWorker* some) {
      return std::count(turn.failed_on().begin(), turn.failed_on().end(), some->name) > 0;
    };
    return !has_failed(&hand) ||
           (job_.settled() && std::all_of(fit_.begin(), fit_.end(), has_failed));
  }

  Job& job_;
  const std::vector<TaskWorker*>& fit_;
  std::map<uint64_t, ConsumerQueue> queues_;  // By consumer.
  std::set<uint64_t> unbound_;
  size_t places_ = 0;  // On each worker, for each queue.
};

}  // namespace

void HandOut(Job& job, const std::vector<TaskWorker*>& fit) {
  if (job.begun()) Scheduler(job, fit).Run();
}

}  // namespace tensorferry
