#include <sys/eventfd.h>

#include <deque>
#include <future>
#include <random>

#include "dataplane/engine/progress_engine.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// Opens latches for other threads. Like UCX's shared memory, it signals only once after each Arm,
// which also takes back an earlier signal.
class LatchOpener : public ProgressEngine::Source {
 public:
  explicit LatchOpener(ProgressEngine& engine) : engine_(engine) {
    const ProgressEngine::Lock lock(engine_);
    engine_.Add(this);
  }
  ~LatchOpener() override {
    const ProgressEngine::Lock lock(engine_);
    engine_.Remove(this);
  }

  void Queue(ProgressEngine::Latch& latch) {
    const MutexLock lock(mutex_);
    queued_.push_back(&latch);
    if (std::exchange(armed_, false)) eventfd_write(signal_.get(), 1);
  }

  std::atomic<std::thread::id> armed_by;
  std::atomic<std::thread::id> opened_by;

 private:
  bool Poll() override {
    const MutexLock lock(mutex_);
    if (queued_.empty()) return false;
    opened_by = std::this_thread::get_id();
    for (ProgressEngine::Latch* latch : std::exchange(queued_, {})) engine_.Open(*latch);
    return true;
  }

  std::optional<int> Arm() override {
    const MutexLock lock(mutex_);
    eventfd_t count = 0;
    eventfd_read(signal_.get(), &count);
    if (!queued_.empty()) return std::nullopt;
    armed_ = true;
    armed_by = std::this_thread::get_id();
    return signal_.get();
  }

  ProgressEngine& engine_;
  const FileDescriptor signal_{eventfd(0, EFD_NONBLOCK)};
  Mutex mutex_;
  std::vector<ProgressEngine::Latch*> queued_;
  bool armed_ = false;
};

class Waiting : public testing::Test {
 protected:
  static constexpr int kRounds = 300;
  // A loaded host may stall a test for that long a few times.
  static constexpr uint64_t kFewUnwokenSleeps = 5;

  ProgressEngine::Latch& NewLatch() {
    const MutexLock lock(mutex_);
    return latches_.emplace_back();
  }

  bool Await(ProgressEngine::Latch& latch) { return engine_.Await(latch, After(kLongWait)); }

  // Returns once that thread has armed the source.
  std::jthread SleepingWaiter(ProgressEngine::Latch& latch) {
    source_.armed_by = std::thread::id();
    std::jthread waiter([&] { EXPECT_TRUE(Await(latch)); });
    const WaitLimit limit{After(kLongWait)};
    while (source_.armed_by != waiter.get_id() && limit.Pause(20us)) {
    }
    EXPECT_FALSE(limit.exhausted());
    return waiter;
  }

  void TearDown() override { EXPECT_LE(engine_.unwoken_sleeps(), kFewUnwokenSleeps); }

  Mutex mutex_;
  std::deque<ProgressEngine::Latch> latches_;
  ProgressEngine engine_{/*cpu_quota=*/0};
  LatchOpener source_{engine_};
};

TEST_F(Waiting, ASourceWakesTheWaiterItself) {
  for (int i = 0; i < kRounds; ++i) {
    ProgressEngine::Latch& latch = NewLatch();
    std::jthread waiter = SleepingWaiter(latch);
    const std::thread::id id = waiter.get_id();
    source_.Queue(latch);
    waiter.join();
    ASSERT_EQ(source_.opened_by, id);
  }
}

TEST_F(Waiting, OtherThreadsWakeItWithALatchATaskOrATimer) {
  for (int i = 0; i < 60; ++i) {
    ProgressEngine::Latch& latch = NewLatch();
    const auto open = [&] { engine_.Open(latch); };
    ProgressEngine::Timer timer(engine_, open);
    const std::jthread waiter = SleepingWaiter(latch);
    const ProgressEngine::Lock lock(engine_);
    if (i % 3 == 0) open();
    if (i % 3 == 1) engine_.NextRound(open);
    if (i % 3 == 2) timer.Set(Now() + 100us);
  }
}

TEST_F(Waiting, EndsAtItsDeadlineWhoeverPolls) {
  const auto time_out = [&] {
    const Instant deadline = Now() + 2ms;
    EXPECT_FALSE(engine_.Await(NewLatch(), deadline));
    EXPECT_GE(Now(), deadline);
  };
  time_out();
  ProgressEngine::Latch& latch = NewLatch();
  const std::jthread waiter = SleepingWaiter(latch);
  time_out();
  source_.Queue(latch);
}

TEST_F(Waiting, TheBackgroundThreadTakesOverAfterEveryWait) {
  std::mt19937 random(1);
  for (int i = 0; i < kRounds; ++i) {
    for (uint32_t waits = 1 + random() % 200; waits > 0; --waits) {
      ProgressEngine::Latch& latch = NewLatch();
      const bool times_out = random() % 4 == 0;
      if (!times_out) source_.Queue(latch);
      ASSERT_EQ(engine_.Await(latch, times_out ? Now() : kNever), !times_out);
    }
    ProgressEngine::Latch& unawaited = NewLatch();
    source_.Queue(unawaited);
    ASSERT_TRUE(Eventually([&] { return unawaited.is_open(); }));
  }
}

TEST_F(Waiting, ALongWaitLeavesThePollingToLaterOnes) {
  ProgressEngine::Latch& last = NewLatch();
  const std::jthread waiter = SleepingWaiter(last);
  EXPECT_TRUE(Eventually([&] {
    engine_.Await(NewLatch(), Now() + 1ms);
    ProgressEngine::Latch& latch = NewLatch();
    source_.Queue(latch);
    return Await(latch) && source_.opened_by == std::this_thread::get_id();
  }));
  source_.Queue(last);
}

TEST_F(Waiting, ManyThreadsAreEachWoken) {
  constexpr size_t kThreads = 4;
  std::vector<ProgressEngine::Latch*> turns(20 * kRounds);
  for (ProgressEngine::Latch*& turn : turns) turn = &NewLatch();
  std::vector<std::jthread> threads(kThreads);
  for (size_t first = 0; first < kThreads; ++first) {
    threads[first] = std::jthread([&, first] {
      for (size_t i = first; i < turns.size() && Await(*turns[i]); i += kThreads) {
        if (i + 1 < turns.size()) source_.Queue(*turns[i + 1]);
      }
    });
  }
  source_.Queue(*turns[0]);
  threads.clear();
  EXPECT_TRUE(turns.back()->is_open());
}

TEST_F(Waiting, GoesOnAfterStop) {
  ProgressEngine::Latch& first = NewLatch();
  ProgressEngine::Latch& second = NewLatch();
  std::jthread waiter = SleepingWaiter(first);
  std::future<bool> follower = std::async(std::launch::async, [&] { return Await(second); });
  EXPECT_EQ(follower.wait_for(5ms), std::future_status::timeout);
  engine_.Stop();
  source_.Queue(first);
  waiter.join();
  source_.Queue(second);
  EXPECT_TRUE(follower.get());
}

}  // namespace
}  // namespace tensorferry
