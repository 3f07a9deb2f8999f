#include "dataplane/engine/spin_policy.h"

#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// A poller whose polls each take a microsecond of a made-up clock.
class MadeUpPoller {
 public:
  struct Waited {
    Nanos spun{};
    int yields = 0;
    int sleeps = 0;
  };

  explicit MadeUpPoller(std::optional<double> cpu_quota = {}) : policy(cpu_quota) {}

  // Waits so many times for work that comes after `delay`.
  Waited Wait(Nanos delay, int times = 1, bool bulk = false) {
    Waited waited;
    for (int i = 0; i < times; ++i) {
      policy.ExpectWork();
      for (const Instant work_at = now + delay; now < work_at;) {
        const SpinPolicy::Step step = policy.OnIdle(now, bulk);
        if (step == SpinPolicy::Step::kSleep) {
          ++waited.sleeps;
          now = work_at;
          break;
        }
        if (step == SpinPolicy::Step::kYield) {
          ++waited.yields;
          policy.OnYield(now, now + yield_takes);
          now += yield_takes;
        }
        now += 1us;
        waited.spun += 1us;
      }
    }
    policy.ExpectWork();
    return waited;
  }

  void MeetBusyCores() {
    yield_takes = 4ms;
    Wait(150us, 2);
    ASSERT_TRUE(policy.cores_are_busy(now));
  }

  SpinPolicy policy;
  Instant now = Instant() + 1h;
  Nanos yield_takes{};
};

TEST(SpinPolicy, OnIdleCoresSpinsThenYieldsThenSleeps) {
  MadeUpPoller poller;
  EXPECT_THAT(poller.Wait(20us), testing::FieldsAre(20us, 0, 0));
  EXPECT_THAT(poller.Wait(150us), testing::FieldsAre(150us, testing::Gt(0), 0));
  EXPECT_THAT(poller.Wait(1s), testing::FieldsAre(SpinPolicy::kSpin, testing::_, 1));
  EXPECT_EQ(poller.Wait(1ms, 1, /*bulk=*/true).sleeps, 0);
  EXPECT_EQ(poller.Wait(1s, 1, /*bulk=*/true).spun, SpinPolicy::kBulkSpin);
}

TEST(SpinPolicy, DoesNotSpinAfterAWakeUpThatBroughtNoWork) {
  MadeUpPoller poller;
  poller.policy.ExpectWork();
  EXPECT_EQ(poller.policy.OnIdle(poller.now, false), SpinPolicy::Step::kPoll);
  EXPECT_EQ(poller.policy.OnIdle(poller.now + 1ms, false), SpinPolicy::Step::kSleep);
  EXPECT_EQ(poller.policy.OnIdle(poller.now + 2ms, true), SpinPolicy::Step::kSleep);
}

TEST(SpinPolicy, YieldsAtOnceWhileItsPeerSharesItsCore) {
  MadeUpPoller poller;
  poller.yield_takes = 10us;
  poller.Wait(35us);
  EXPECT_THAT(poller.Wait(5us, 10), testing::FieldsAre(10us, 10, 0));
  poller.yield_takes = 0us;
  poller.Wait(5us);
  EXPECT_EQ(poller.Wait(5us).yields, 0);
}

TEST(SpinPolicy, ToleratesRareInterruptions) {
  MadeUpPoller poller;
  for (int i = 0; i < 20; ++i) {
    poller.yield_takes = 3ms;
    poller.Wait(150us);
    poller.yield_takes = 0us;
    EXPECT_EQ(poller.Wait(150us, 200).sleeps, 0);
  }
}

TEST(SpinPolicy, OnBusyCoresRarelyYieldsAndHardlySpinsInVain) {
  MadeUpPoller poller;
  poller.MeetBusyCores();
  constexpr int kWaits = 100'000;
  const MadeUpPoller::Waited waited = poller.Wait(150us, kWaits);
  EXPECT_GT(waited.yields, 0);
  EXPECT_LT(waited.yields, kWaits / 4000);
  EXPECT_LT(waited.spun, kWaits * 1us);
}

TEST(SpinPolicy, OnBusyCoresKeepsSpinningBrieflyWhileThatFindsWork) {
  MadeUpPoller poller;
  poller.MeetBusyCores();
  for (int slice = 0; slice < 10; ++slice) {
    EXPECT_THAT(poller.Wait(40us, 100), testing::FieldsAre(4ms, 0, 0));
    EXPECT_THAT(poller.Wait(4ms), testing::FieldsAre(SpinPolicy::kBusySpin, 0, 1));
  }
}

TEST(SpinPolicy, OnBusyCoresNoticesThatBriefSpinsPayAgain) {
  MadeUpPoller poller;
  poller.MeetBusyCores();
  poller.Wait(150us, 100);
  EXPECT_GT(poller.Wait(5us, 256).sleeps, 0);
  EXPECT_EQ(poller.Wait(5us, 256).sleeps, 0);
}

TEST(SpinPolicy, NoticesThatCoresAreIdleAgain) {
  for (const bool after_a_rest : {false, true}) {
    MadeUpPoller poller;
    poller.MeetBusyCores();
    poller.Wait(150us, 30'000);
    poller.yield_takes = 0us;
    if (after_a_rest) {
      poller.now += SpinPolicy::kMaxPause;
    } else {
      poller.Wait(150us, SpinPolicy::kMaxSleepsInPause);
    }
    EXPECT_EQ(poller.Wait(150us, 100).sleeps, 0);
  }
}

TEST(SpinPolicy, LongSpinsGetATenthOfAQuota) {
  MadeUpPoller poller(0.5);
  const Nanos spun = poller.Wait(1ms, 10'000).spun;
  EXPECT_THAT(spun, testing::AllOf(testing::Gt(480ms), testing::Lt(520ms)));
  EXPECT_EQ(MadeUpPoller(16).Wait(150us, 10'000).sleeps, 0);
}

TEST(SpinPolicy, TimeWithoutTheCoreIsNotChargedToAQuota) {
  MadeUpPoller poller(0.5);
  poller.policy.ExpectWork();
  poller.policy.OnIdle(poller.now, false);
  poller.now += 50ms;
  EXPECT_EQ(poller.policy.OnIdle(poller.now, false), SpinPolicy::Step::kSleep);
  EXPECT_EQ(poller.Wait(150us).sleeps, 0);
}

TEST(SpinPolicy, ShortSpinsAreCheaperThanSleepingUnderAQuota) {
  EXPECT_EQ(MadeUpPoller(0.5).Wait(10us, 10'000).sleeps, 0);
  EXPECT_THAT(MadeUpPoller(0).Wait(10us, 10), testing::FieldsAre(0us, 0, 10));
}

}  // namespace
}  // namespace tensorferry
