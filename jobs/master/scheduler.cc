#include "jobs/master/scheduler.h"

#include <algorithm>
#include <optional>
#include <set>

#include "base/limits.h"

namespace tensorferry {
namespace {

// A worker that fails every task at once must not open them all.
constexpr size_t kMostWaiting = 256;
constexpr Nanos kSuspectsKeptApart = std::chrono::seconds(3);

// Where turns go: to one consumer, or to a batch job's sinks. Each worker has its own places for
// each, so that a consumer that is behind holds up no other.
struct Lane {
  uint64_t consumer = 0;
  uint64_t limit = 0;
  size_t max_open = SIZE_MAX;
  size_t open = 0;
  std::set<uint64_t> waiting = {};
  absl::flat_hash_map<uint64_t, uint32_t> running = {};  // By incarnation.
};

class Scheduler {
 public:
  Scheduler(Job& job, const std::vector<Hand*>& fit) : job_(job), fit_(fit) {
    const v1::JobProgress& progress = job.progress();
    if (job.spec().has_output()) lanes_[0] = {0, job.turns()};
    for (const auto& [id, consumer] : progress.consumers()) {
      if (!consumer.ended()) lanes_[id] = {id, consumer.limit(), consumer.max_tasks()};
    }
    const size_t share = kMaxTasksOfWorker / std::max<size_t>(lanes_.size(), 1);
    places_ = std::clamp<size_t>(share, 1, job.spec().tasks_per_worker());
    for (const auto& [number, turn] : progress.open()) {
      const auto lane = lanes_.find(turn.consumer());
      if (lane == lanes_.end()) {
        unbound_.insert(number);
        continue;
      }
      ++lane->second.open;
      if (turn.attempt() == 0) lane->second.waiting.insert(number);
      if (Job::IsRunning(turn)) ++lane->second.running[turn.incarnation()];
    }
  }

  // One turn for each lane at a time, the emptiest first, so that consumers get equal shares.
  void Run() {
    std::vector<Lane*> lanes;
    lanes.reserve(lanes_.size());
    for (auto& [id, lane] : lanes_) lanes.push_back(&lane);
    std::stable_sort(lanes.begin(), lanes.end(),
                     [](Lane* a, Lane* b) { return a->open < b->open; });
    while (!lanes.empty()) {
      std::vector<Lane*> served;
      for (Lane* lane : lanes) {
        if (ServeOnce(*lane)) served.push_back(lane);
      }
      lanes = std::move(served);
    }
  }

 private:
  bool ServeOnce(Lane& lane) {
    const bool takes_more = lane.open < lane.max_open &&
                            (job_.progress().next_turn() < lane.limit || !unbound_.empty());
    if (!takes_more && lane.waiting.empty()) return false;
    Hand* best = nullptr;
    uint64_t number = 0;
    for (Hand* hand : fit_) {
      if (!hand->can_take() || (best != nullptr && best->wanted.size() <= hand->wanted.size()))
        continue;
      if (const std::optional<uint64_t> choice = Choose(lane, *hand)) {
        best = hand;
        number = *choice;
      }
    }
    if (best == nullptr) return false;
    best->Give(job_.info(), job_.Assign(number, lane.consumer, best->incarnation, best->name));
    best->has_suspect |= job_.progress().open().at(number).suspect();
    ++lane.running[best->incarnation];
    if (lane.waiting.erase(number) == 0) ++lane.open;
    unbound_.erase(number);
    return true;
  }

  std::optional<uint64_t> Choose(const Lane& lane, const Hand& hand) const {
    const auto running = lane.running.find(hand.incarnation);
    if ((running != lane.running.end() && running->second >= places_) ||
        !job_.MayDeliver(hand.incarnation, lane.consumer)) {
      return std::nullopt;
    }
    for (uint64_t number : lane.waiting) {
      if (MayRun(hand, number)) return number;
    }
    if (lane.open >= lane.max_open) return std::nullopt;
    for (uint64_t number : unbound_) {
      if (number < lane.limit && MayRun(hand, number)) return number;
    }
    const uint64_t next = job_.progress().next_turn();
    if (next >= lane.limit || lane.waiting.size() >= kMostWaiting) return std::nullopt;
    return next;
  }

  bool MayRun(const Hand& hand, uint64_t number) const {
    const Job::Turn& turn = job_.progress().open().at(number);
    // Or a task that kills its worker would take the same innocent one along each time.
    if (turn.suspect() && hand.has_suspect &&
        job_.age() - Nanos(turn.since_ns()) < kSuspectsKeptApart) {
      return false;
    }
    // The fault may be the worker's, so the others are tried first.
    const auto has_failed = [&](const Hand* some) {
      return std::count(turn.failed_on().begin(), turn.failed_on().end(), some->name) > 0;
    };
    return !has_failed(&hand) ||
           (job_.settled() && std::all_of(fit_.begin(), fit_.end(), has_failed));
  }

  Job& job_;
  const std::vector<Hand*>& fit_;
  std::map<uint64_t, Lane> lanes_;  // By consumer.
  std::set<uint64_t> unbound_;
  size_t places_ = 0;  // On each worker, for each lane.
};

}  // namespace

void HandOut(Job& job, const std::vector<Hand*>& fit) {
  if (job.begun()) Scheduler(job, fit).Run();
}

}  // namespace tensorferry
