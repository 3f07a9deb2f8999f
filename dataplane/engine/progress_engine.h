#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"

#include "base/clock.h"
#include "base/recycling.h"
#include "base/system.h"
#include "dataplane/engine/engine_lock.h"
#include "telemetry/meters.h"
#include "telemetry/timeline.h"

namespace tensorferry {

// Owns one worker's transfer state: links, channels and rendezvous are touched only under its Lock.
//
// A thread that waits polls the transports itself, so the fast path has no hand-over. A background
// thread polls when nobody waits, and sleeps when nothing happens.
class ProgressEngine {
 public:
  using Closure = std::function<void()>;
  using QueuedClosure = absl::AnyInvocable<void()>;  // It holds a shared_ptr without allocating.

  // Something to poll.
  class Source {
   public:
    virtual ~Source() = default;
    // Whether anything happened.
    virtual bool Poll() = 0;
    // A descriptor that turns readable when there is work, or nothing if only polling can tell.
    virtual std::optional<int> Arm() = 0;
  };

  class ABSL_SCOPED_LOCKABLE [[nodiscard]] Lock {
   public:
    explicit Lock(ProgressEngine& engine) ABSL_EXCLUSIVE_LOCK_FUNCTION(engine_lock);
    ~Lock() ABSL_UNLOCK_FUNCTION();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

   private:
    ProgressEngine& engine_;
  };

  // Runs a task under the lock at a set time. Set, cancel and, while set, destroy it under the
  // lock.
  class Timer {
   public:
    Timer(ProgressEngine& engine, Closure task) : engine_(engine), task_(std::move(task)) {}
    ~Timer() { Cancel(); }
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;

    void Set(Instant when) REQUIRES_ENGINE;
    void Cancel() REQUIRES_ENGINE;
    bool is_set() const { return entry_.has_value(); }

   private:
    friend class ProgressEngine;
    ProgressEngine& engine_;
    Closure task_;
    std::optional<RecyclingMultimap<Instant, Timer*>::iterator> entry_;
  };

  // Opens once. Readable without the lock.
  class Latch {
   public:
    bool is_open() const { return open_.load(std::memory_order_acquire); }

   private:
    friend class ProgressEngine;
    std::atomic<bool> open_ = false;
    std::atomic<bool> has_sleeper_ = false;
  };

  ProgressEngine();
  ~ProgressEngine();

  // Without the lock.

  // Whether `latch` opened by the deadline.
  bool Await(Latch& latch, Instant deadline);
  // Ends the background thread. The lock stays usable.
  void Stop();
  // Whether this thread is inside a task given to PostCallback.
  static bool InCallback();

  // Under the lock.

  void Add(Source* source) REQUIRES_ENGINE;
  void Remove(Source* source) REQUIRES_ENGINE;
  void Open(Latch& latch) REQUIRES_ENGINE;
  // Runs `task` just before the lock is released, and so outside any transport's callback.
  void Defer(QueuedClosure task) REQUIRES_ENGINE { deferred_.push_back(std::move(task)); }
  // Runs `task` when anyone next polls.
  void NextRound(QueuedClosure task) REQUIRES_ENGINE;
  // Calls `check` at every poll until it returns true, for what cannot wake a sleeper.
  void Watch(std::function<bool()> check) REQUIRES_ENGINE;
  bool watching() const REQUIRES_ENGINE { return !watched_.empty(); }
  // Runs `task`, and destroys it, on the callback thread: without the lock, and in the order posted.
  // For users' code, and for destructors that may block.
  void PostCallback(Closure task) REQUIRES_ENGINE;
  // Keeps `object` alive until the calls that may still be using it have returned.
  void Retire(std::shared_ptr<void> object) REQUIRES_ENGINE {
    retired_.push_back(std::move(object));
  }
  // Bulk data is moving, so a pause is no reason to sleep yet.
  void KeepAwake() REQUIRES_ENGINE;
  // When the latest poll began, for those who can do without the clock's cost.
  Instant polled_at() const REQUIRES_ENGINE { return polled_at_; }
  // Handles what has already arrived, so that news from the control plane does not overtake it.
  void Drain() REQUIRES_ENGINE;
  Meters& meters() REQUIRES_ENGINE { return meters_; }
  Timeline& timeline() REQUIRES_ENGINE { return timeline_; }
  // Whether either wants to hear of transfers.
  bool recording() const REQUIRES_ENGINE { return meters_.counts_transfers || timeline_.on(); }

 private:
  bool PollOnce(Instant now);
  void RunDeferred();
  // Polls until `finished`, or until nothing has happened for a while. Returns which, and leaves
  // the time in `now`.
  template <typename Predicate>
  bool Spin(Predicate finished, Instant& now);
  void RunBackground();
  bool UserIsPolling();
  // Between the background thread's polls.
  bool MayStandBy(Instant now);
  void StandBy();
  void SleepUntilWork(Nanos& backoff);
  void Wake();
  void WakeIfAsleep();

  std::mutex mutex_;
  std::atomic<int> contenders_ = 0;  // Pollers let these go first.

  // Under mutex_.
  std::vector<Source*> sources_;
  RecyclingMultimap<Instant, Timer*> timers_;
  std::vector<QueuedClosure> deferred_;
  std::vector<QueuedClosure> next_round_;
  std::list<std::function<bool()>> watched_;
  std::vector<Closure> callbacks_;
  std::vector<std::shared_ptr<void>> retired_;
  Instant asleep_until_;
  Instant polled_at_;
  Timeline timeline_;
  Meters meters_;

  std::atomic<bool> bulk_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> user_polling_ = false;
  std::atomic<Instant> user_left_at_{};
  std::atomic<bool> user_only_looked_ = false;
  std::atomic<bool> wake_on_leaving_ = false;

  // Threads that wait without polling.
  std::mutex sleepers_mutex_;
  std::condition_variable latch_opened_;
  std::atomic<int> sleepers_ = 0;

  FileDescriptor wake_fd_;
  std::thread background_;
};

}  // namespace tensorferry
