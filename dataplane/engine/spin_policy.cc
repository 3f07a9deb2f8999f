#include "dataplane/engine/spin_policy.h"

#include <algorithm>
#include <utility>

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// A yield that takes this long has switched to another thread and back.
constexpr Nanos kSwitchedYield = 2us;
// One that takes this long gave away a time slice, or was throttled.
constexpr Nanos kLostYield = 500us;
// Even an idle host takes the core now and then.
constexpr Nanos kMaxTolerance = 5ms;
constexpr int kSpunPerTolerated = 8;
// A pause has one sleep for each of these that was lost beyond the tolerance.
constexpr Nanos kLostPerSleep = 2us;
// After a brief spin that found nothing, up to 2 to the power of this are skipped.
constexpr int kMaxMisses = 8;

constexpr double kShareOfQuota = 0.1;
constexpr Nanos kQuotaPeriod = 100ms;

}  // namespace

SpinPolicy::SpinPolicy(std::optional<double> cpu_quota)
    : cpu_quota_(cpu_quota), tolerance_(kMaxTolerance) {}

SpinPolicy::Step SpinPolicy::OnIdle(Instant now, bool bulk) {
  if (state_ == State::kExpecting) {
    state_ = Begin(now);
    spun_ = 0ns;
    counted_until_ = now;
  }
  if (state_ == State::kSleeping) return Step::kSleep;
  just_gave_way_ = false;
  const bool briefly = state_ == State::kSpinningBriefly;
  const Nanos limit = briefly ? kBusySpin : bulk ? kBulkSpin : kSpin;
  // Any more is time in which the thread did not run.
  spun_ = std::min(spun_ + (now - std::exchange(counted_until_, now)), limit);
  if (spun_ < limit) {
    return !briefly && (shares_core_ || spun_ > kShortSpin) ? Step::kYield : Step::kPoll;
  }
  if (briefly) {
    --sleeps_left_;
    spins_to_skip_ = (1 << misses_) - 1;
    misses_ = std::min(misses_ + 2, kMaxMisses);
  }
  EndSpin(State::kSleeping);
  return Step::kSleep;
}

void SpinPolicy::OnYield(Instant before, Instant after) {
  const Nanos took = after - before;
  just_gave_way_ = took >= kSwitchedYield && took < kLostYield;
  if (took < kLostYield) return;
  EndSpin(State::kSleeping);
  tolerance_ = std::max(tolerance_ - took, -kMaxSleepsInPause * kLostPerSleep);
  sleeps_left_ = -tolerance_ / kLostPerSleep;
  paused_until_ = after + kMaxPause;
}

SpinPolicy::State SpinPolicy::Begin(Instant now) {
  if (!HasQuota(now)) return State::kSleeping;
  if (!cores_are_busy(now)) return State::kSpinning;
  if (spins_to_skip_ == 0) return State::kSpinningBriefly;
  --spins_to_skip_;
  --sleeps_left_;
  return State::kSleeping;
}

bool SpinPolicy::HasQuota(Instant now) {
  if (!cpu_quota_) return true;
  const auto share_of = [this](Nanos span) {
    return std::chrono::duration_cast<Nanos>(span * *cpu_quota_ * kShareOfQuota);
  };
  const Nanos passed = std::min(now - std::exchange(refilled_at_, now), kQuotaPeriod);
  quota_left_ = std::min(quota_left_ + share_of(passed), share_of(kQuotaPeriod));
  return quota_left_ > 0ns;
}

void SpinPolicy::EndSpin(State next) {
  const State ended = std::exchange(state_, next);
  if (ended == State::kSpinning) {
    shares_core_ = just_gave_way_;
    tolerance_ = std::min(tolerance_ + spun_ / kSpunPerTolerated, kMaxTolerance);
  } else if (ended != State::kSpinningBriefly) {
    return;
  } else if (next == State::kExpecting) {
    misses_ = std::max(misses_ - 1, 0);
  }
  if (cpu_quota_ && spun_ > kShortSpin) quota_left_ -= spun_;
}

}  // namespace tensorferry
