#pragma once

#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/any_invocable.h"

#include "base/clock.h"
#include "base/mutex.h"
#include "base/ownership.h"
#include "base/recycling.h"
#include "base/system.h"
#include "dataplane/engine/callback_thread.h"
#include "dataplane/engine/engine_lock.h"
#include "telemetry/meters.h"
#include "telemetry/timeline.h"

namespace tensorferry {

class Pollers;

using SpinPause = Guard<struct SpinPauseTag>;

// One worker's event loop, and the lock that guards its links, channels and rendezvous. The worker
// and its futures share it.
//
// A thread that waits for a future polls the transports itself, and sleeps on their descriptors, so
// a transfer involves no other thread. The "ferry-progress" thread does so when nobody waits.
class ProgressEngine : public std::enable_shared_from_this<ProgressEngine> {
 public:
  using Closure = std::function<void()>;
  using QueuedClosure = absl::AnyInvocable<void()>;  // It holds a shared_ptr without allocating.

  // A transport that the engine polls, under the lock. One with threads of its own queues their
  // results for Poll, and returns an eventfd from Arm.
  class Source {
   public:
    virtual ~Source() = default;
    // Whether anything happened.
    virtual bool Poll() REQUIRES_ENGINE = 0;
    // A descriptor that turns readable when there is work, or nothing if only polling can tell.
    virtual std::optional<int> Arm() REQUIRES_ENGINE = 0;
  };

  // Holds the engine lock. Just before it lets go, it runs what was given to Defer.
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

  // What Await waits for. It opens once, and may be read without the lock.
  class Latch {
   public:
    bool is_open() const { return open_.load(std::memory_order_acquire); }

   private:
    friend class ProgressEngine;
    friend class Pollers;
    std::atomic<bool> open_ = false;
    std::atomic<bool> has_sleeper_ = false;
  };

  ProgressEngine();
  // Spins as if the process had this quota, in cores. With 0, it never does.
  explicit ProgressEngine(std::optional<double> cpu_quota);
  ~ProgressEngine();

  // Without the lock.

  // Whether `latch` opened by the deadline.
  bool Await(Latch& latch, Instant deadline);
  // Ends the engine's threads, as CallbackThread::Stop describes. The lock stays usable.
  void Stop();
  // Confines the "ferry-progress" thread to `cpus`. Returns false if it may use none of them.
  bool BindBackground(const cpu_set_t& cpus);
  static bool InCallback() { return CallbackThread::IsCurrent(); }
  // How many sleeps have lasted as long as any may. Amid traffic, each is a lost wake-up.
  uint64_t unwoken_sleeps() const;

  // Under the lock.

  // For code that the analysis cannot follow. Builds with kCheckLocks abort if it is not so.
  void AssertLocked() const ABSL_ASSERT_EXCLUSIVE_LOCK(engine_lock) {
    if (kCheckLocks && owner_ != std::this_thread::get_id()) std::abort();
  }
  void Add(Source* source) REQUIRES_ENGINE;
  void Remove(Source* source) REQUIRES_ENGINE;
  void Open(Latch& latch) REQUIRES_ENGINE;
  // Runs `task` just before the lock is released, and so outside any transport's callback.
  void Defer(QueuedClosure task) REQUIRES_ENGINE {
    AssertLocked();
    deferred_.push_back(std::move(task));
  }
  // Runs `task` on this thread, just after it has released the lock. It must not block for long.
  void AfterUnlock(QueuedClosure task) REQUIRES_ENGINE { unlocked_.push_back(std::move(task)); }
  // Runs `task` when anyone next polls.
  void NextRound(QueuedClosure task) REQUIRES_ENGINE;
  // Calls `check` at every poll until it returns true, for events that no descriptor signals.
  void Watch(std::function<bool()> check) REQUIRES_ENGINE;
  bool watching() const REQUIRES_ENGINE { return !watched_.empty(); }
  // Runs `task`, and destroys it, on the callback thread: without the lock, and in the order
  // posted. For users' code, and for destructors that may block.
  void PostCallback(Closure task) REQUIRES_ENGINE { callbacks_.push_back(std::move(task)); }
  // Keeps `object` alive until the calls that may still be using it have returned.
  void Retire(std::shared_ptr<const void> object) REQUIRES_ENGINE {
    retired_.push_back(std::move(object));
  }
  // Bulk data is moving, so a pause is no reason to sleep yet.
  void KeepAwake() REQUIRES_ENGINE;
  // While the result lives, a peer needs this core, so pollers sleep without spinning first.
  SpinPause PauseSpinning() REQUIRES_ENGINE;
  // When the latest poll began, which is cheaper than reading the clock.
  Instant polled_at() const REQUIRES_ENGINE { return polled_at_; }
  // Whether that is the first poll since a sleep.
  bool has_slept() const REQUIRES_ENGINE { return has_slept_; }
  // Handles what has already arrived, so that a notification from the control plane does not
  // overtake it.
  void Drain() REQUIRES_ENGINE;
  // Whether this poll is one of those, and so may skip nothing.
  bool draining() const REQUIRES_ENGINE { return draining_; }
  Meters& meters() REQUIRES_ENGINE { return meters_; }
  Timeline& timeline() REQUIRES_ENGINE { return timeline_; }
  // Whether the meters or the timeline want an Event for each transfer.
  bool recording() const REQUIRES_ENGINE { return meters_.counts_transfers || timeline_.on(); }

 private:
  friend class Pollers;

  bool PollOnce(Instant now) REQUIRES_ENGINE;
  void RunDeferred() REQUIRES_ENGINE;
  bool has_queued_work() const REQUIRES_ENGINE {
    return !next_round_.empty() || !deferred_.empty();
  }
  Instant next_timer() const REQUIRES_ENGINE {
    return timers_.empty() ? kNever : timers_.begin()->first;
  }

  std::mutex mutex_;                    // The analysis knows it as `engine_lock`.
  std::atomic<std::thread::id> owner_;  // Set only with kCheckLocks.
  std::atomic<int> spin_pauses_ = 0;
  std::atomic<int> contenders_ = 0;  // Pollers let these go first.

  std::vector<Source*> sources_ GUARDED_BY_ENGINE;
  RecyclingMultimap<Instant, Timer*> timers_ GUARDED_BY_ENGINE;
  std::vector<QueuedClosure> deferred_ GUARDED_BY_ENGINE;
  absl::InlinedVector<QueuedClosure, 1> unlocked_ GUARDED_BY_ENGINE;
  std::vector<QueuedClosure> next_round_ GUARDED_BY_ENGINE;
  std::list<std::function<bool()>> watched_ GUARDED_BY_ENGINE;
  std::vector<Closure> callbacks_ GUARDED_BY_ENGINE;  // Posted once deferred work has run.
  std::vector<std::shared_ptr<const void>> retired_ GUARDED_BY_ENGINE;
  bool draining_ GUARDED_BY_ENGINE = false;
  bool has_slept_ GUARDED_BY_ENGINE = false;
  Instant polled_at_ GUARDED_BY_ENGINE;
  Timeline timeline_ GUARDED_BY_ENGINE;
  Meters meters_ GUARDED_BY_ENGINE;

  CallbackThread callback_thread_;
  const std::unique_ptr<Pollers> pollers_;  // Last, because its thread uses the rest.
};

}  // namespace tensorferry
