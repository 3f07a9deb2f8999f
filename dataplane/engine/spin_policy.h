#pragma once

#include <cstdint>
#include <optional>

#include "base/clock.h"

namespace tensorferry {

// Decides what a polling thread does when it has found no work.
//
// On a core that nobody else wants, spinning saves a wake-up and harms no one. On a busy one, a
// yield gives away a whole time slice, while the scheduler would run a sleeper at once. So after
// slow yields there is a pause, with no yields and only brief spins, and those only while they find
// work. Under a CPU quota, long spins get only a share of that.
class SpinPolicy {
 public:
  enum class Step { kPoll, kYield, kSleep };

  // Longer than a sleeping peer takes to wake and answer, or a slow exchange would stay slow.
  static constexpr Nanos kSpin = std::chrono::microseconds(200);
  static constexpr Nanos kBulkSpin = std::chrono::milliseconds(2);
  // Up to here a spin costs about as much as a sleep. From here on it offers the core to others,
  // which is a system call, so a round trip over TCP should be over by then.
  static constexpr Nanos kShortSpin = std::chrono::microseconds(30);
  // Enough for most sleeping peers, so that two can get back to spinning.
  static constexpr Nanos kBusySpin = std::chrono::microseconds(100);
  // Yielding again may lose a time slice, so on cores that stay busy it waits for one of these.
  static constexpr int64_t kMaxSleepsInPause = 8192;
  static constexpr Nanos kMaxPause = std::chrono::seconds(2);

  // The quota is in cores. With 0, it never spins.
  explicit SpinPolicy(std::optional<double> cpu_quota);

  // A wait begins, or a poll found work, so more is likely to come soon.
  void ExpectWork() { EndSpin(State::kExpecting); }
  void ExpectNoWork() { EndSpin(State::kSleeping); }
  // A poll found none. After kSleep, that is the answer until ExpectWork.
  Step OnIdle(Instant now, bool bulk);
  void OnYield(Instant before, Instant after);
  bool cores_are_busy(Instant now) const { return sleeps_left_ > 0 && now < paused_until_; }

 private:
  enum class State { kExpecting, kSpinning, kSpinningBriefly, kSleeping };

  State Begin(Instant now);
  bool HasQuota(Instant now);
  void EndSpin(State next);

  const std::optional<double> cpu_quota_;
  State state_ = State::kSleeping;
  Nanos spun_{};  // In this spin, up to `counted_until_`.
  Instant counted_until_;

  bool just_gave_way_ = false;  // Another thread ran during the latest yield.
  bool shares_core_ = false;    // The last spin's work came from such a thread.

  Nanos tolerance_;  // How much more time may be lost in yields. Spinning earns it back.
  int64_t sleeps_left_ = 0;
  Instant paused_until_;
  int misses_ = 0;  // Brief spins that find nothing raise it, and the others lower it.
  int spins_to_skip_ = 0;

  Nanos quota_left_{};
  Instant refilled_at_;
};

}  // namespace tensorferry
