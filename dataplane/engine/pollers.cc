#include "dataplane/engine/pollers.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>
#include <system_error>

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// The background thread takes over this long after a user's wait has ended. A user can post a few
// hundred transfers meanwhile, during which two pollers would only contend.
constexpr Nanos kTakeOverAfter = 400us;
// A user whose wait timed out may poll too rarely for a large transfer, so it takes over sooner.
constexpr Nanos kTakeOverAfterTimeout = 50us;
// The alarm is set this far ahead, and put off when less than the margin is left.
constexpr Nanos kAlarmAfter = 500us;
constexpr Nanos kAlarmMargin = 100us;
// A user who has waited this long leaves the polling to those who come later.
constexpr Nanos kLongWait = 1ms;
constexpr Nanos kTimeSlice = 4ms;
// For sources that cannot signal, such as a connection that is closing.
constexpr Nanos kMinBackoff = 50us;
constexpr Nanos kMaxBackoff = 5ms;
constexpr Nanos kWatchInterval = 100us;
// UCX refuses once for each signal that it clears, and only a poll tells whether work was behind
// it.
constexpr int kArmAttempts = 4;
// Bounds the harm of a wake-up that a transport loses.
constexpr Nanos kMaxSleep = 250ms;

// Throws as std::thread does, so that one CatchExhaustion covers both.
FileDescriptor OwnOrThrow(int fd) {
  if (fd < 0) throw std::system_error(errno, std::generic_category());
  return FileDescriptor(fd);
}

timespec TimespecOf(Nanos span) { return absl::ToTimespec(absl::FromChrono(std::max(span, 0ns))); }

// Returns false if the time ran out.
bool SleepOn(std::span<pollfd> descriptors, Nanos span) {
  const timespec timeout = TimespecOf(span);
  return ppoll(descriptors.data(), descriptors.size(), &timeout, nullptr) != 0;
}

// For an eventfd or a timerfd. Returns whether it was ready.
bool ClearIfReady(const pollfd& descriptor) {
  if (eventfd_t count = 0; descriptor.revents != 0) eventfd_read(descriptor.fd, &count);
  return descriptor.revents != 0;
}

}  // namespace

Pollers::Poller::Poller(std::optional<double> cpu_quota)
    : bell(OwnOrThrow(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))),
      policy(cpu_quota),
      backoff(kMinBackoff) {}

void Pollers::Poller::Ring() const { eventfd_write(bell.get(), 1); }

Pollers::Pollers(ProgressEngine& engine, std::optional<double> cpu_quota)
    : engine_(engine),
      user_(cpu_quota),
      background_(cpu_quota),
      alarm_(OwnOrThrow(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK))),
      thread_([this] { RunBackground(); }) {}

bool Pollers::BindBackground(const cpu_set_t& cpus) {
  return pthread_setaffinity_np(thread_.native_handle(), sizeof(cpus), &cpus) == 0;
}

bool Pollers::Stop() {
  if (stopping_.exchange(true)) return false;
  background_.Ring();
  thread_.join();
  followers_.WakeAll();
  return true;
}

void Pollers::KeepAwake() {
  bulk_.store(true, std::memory_order_relaxed);
  Wake();
}

void Pollers::Wake() {
  if (asleep_ == nullptr) return;
  if (const Poller* sleeper = asleep_.exchange(nullptr)) sleeper->Ring();
}

void Pollers::WakeBy(Instant when) {
  if (when < asleep_until_) Wake();
}

void Pollers::WakeFor(const Latch& latch) {
  if (asleep_for_ == &latch) Wake();
  if (following_ > 0) followers_.Wake(&latch);
}

// Users.

bool Pollers::Await(Latch& latch, Instant deadline) {
  while (!latch.is_open()) {
    if (!user_polling_.exchange(true)) {
      const Instant now = PollAsUser(latch, deadline);
      StopPollingAsUser(now, /*timed_out=*/!latch.is_open());
      if (latch.is_open() || now >= deadline) break;
    }
    Follow(latch, deadline);
    if (Now() >= deadline) break;
  }
  return latch.is_open();
}

Instant Pollers::PollAsUser(Latch& latch, Instant deadline) {
  const Instant began = Now();
  const uint64_t followed_before = ever_followed_.load(std::memory_order_relaxed);
  bool has_slept = false;
  user_.policy.ExpectWork();
  user_.backoff = kMinBackoff;
  for (Instant now = began;;) {
    // The first poll sends what the caller has left waiting, which is no sign of more to come.
    const bool is_first = now == began;
    const bool found_work = Poll(user_, now) && !is_first;
    if (latch.is_open() || now >= deadline) return now;
    if (has_slept && now - began > kLongWait && ever_followed_ != followed_before) return now;
    if (Spin(user_, found_work, now)) continue;
    Sleep(user_, &latch, deadline);
    has_slept = true;
    now = Now();
    if (latch.is_open()) return now;
  }
}

void Pollers::StopPollingAsUser(Instant now, bool timed_out) {
  user_left_at_.store(now, std::memory_order_relaxed);
  user_timed_out_.store(timed_out, std::memory_order_relaxed);
  // Followers and the background thread each write first and then read this, so one of us acts.
  user_polling_ = false;
  if (following_ > 0) return HandOver();
  if (alarm_due_.load() > now + (timed_out ? 0ns : kAlarmMargin)) return;
  alarm_due_ = now + kAlarmAfter;
  const itimerspec once{.it_interval = {}, .it_value = TimespecOf(kAlarmAfter)};
  timerfd_settime(alarm_.get(), 0, &once, nullptr);
}

void Pollers::Follow(Latch& latch, Instant deadline) {
  latch.has_sleeper_ = true;
  ++ever_followed_;
  ++following_;
  if (!user_polling_) HandOver();
  // After Stop only users poll, and a connection that is slow to close may still hold the buffer.
  const bool stopped = stopping_;
  followers_.Wait(&latch, stopped ? std::min(deadline, Now() + kMaxBackoff) : deadline,
                  [&] { return latch.open_ || stopping_ != stopped; });
  --following_;
}

void Pollers::HandOver() {
  user_left_at_ = Instant();
  background_.Ring();
}

// The background thread.

void Pollers::RunBackground() {
  pthread_setname_np(pthread_self(), "ferry-progress");
  for (Instant now = Now(); !stopping_;) {
    if (const Instant take_over_at = TakeOverAt(); now < take_over_at) {
      StandBy(take_over_at - now);
      now = Now();
      continue;
    }
    const bool found_work = Poll(background_, now);
    if (!Spin(background_, found_work, now)) {
      Sleep(background_, nullptr, kNever);
      now = Now();
    } else if (now - user_left_at_.load(std::memory_order_relaxed) < kTimeSlice &&
               !background_.policy.cores_are_busy(now)) {
      // A user who left only just now may be waiting for this very core.
      Yield(background_, now);
    }
  }
}

Instant Pollers::TakeOverAt() const {
  if (user_polling_) return kNever;
  return user_left_at_.load() + (user_timed_out_ ? kTakeOverAfterTimeout : kTakeOverAfter);
}

void Pollers::StandBy(Nanos span) {
  std::array<pollfd, 2> descriptors = {
      {{background_.bell.get(), POLLIN, 0}, {alarm_.get(), POLLIN, 0}}};
  background_.policy.ExpectNoWork();
  SleepOn(descriptors, span);
  ClearIfReady(descriptors[0]);
  if (ClearIfReady(descriptors[1])) alarm_due_ = Instant();
}

// Either poller.

bool Pollers::Poll(Poller& poller, Instant& now) {
  bool found_work = false;
  {
    const ProgressEngine::Lock lock(engine_);
    if (&poller == &user_) Wake();  // If the background thread sleeps, it is to stand by instead.
    found_work = MayPoll(poller) && engine_.PollOnce(now);
  }
  now = Now();
  if (found_work) {
    poller.policy.ExpectWork();
    poller.backoff = kMinBackoff;
  }
  return found_work;
}

bool Pollers::Spin(Poller& poller, bool found_work, Instant& now) {
  using enum SpinPolicy::Step;
  const bool bulk = bulk_.load(std::memory_order_relaxed);
  if (!found_work && !bulk && engine_.spin_pauses_.load(std::memory_order_relaxed) > 0)
    poller.policy.ExpectNoWork();
  const SpinPolicy::Step step = found_work ? kPoll : poller.policy.OnIdle(now, bulk);
  if (step == kSleep) {
    bulk_.store(false, std::memory_order_relaxed);
    return false;
  }
  if (step == kYield) Yield(poller, now);
  // A mutex is not fair: without this, a poller would retake it before anyone else woke.
  for (const Instant give_up = now + SpinPolicy::kSpin;
       engine_.contenders_.load(std::memory_order_relaxed) > 0 && now < give_up;) {
    if (poller.policy.cores_are_busy(now)) {
      std::this_thread::sleep_for(1us);
      now = Now();
    } else {
      Yield(poller, now);
    }
  }
  return true;
}

void Pollers::Yield(Poller& poller, Instant& now) {
  std::this_thread::yield();
  const Instant before = std::exchange(now, Now());
  poller.policy.OnYield(before, now);
}

void Pollers::Sleep(Poller& poller, Latch* latch, Instant deadline) {
  Nanos span;
  {
    const ProgressEngine::Lock lock(engine_);
    // Arming takes a source's pending signal, which a sleeping user would then miss.
    if (!MayPoll(poller) || (latch != nullptr && latch->is_open())) return;
    const std::optional<Nanos> longest = Arm(poller);
    if (!longest || (latch != nullptr && latch->is_open())) return poller.policy.ExpectWork();
    const Instant now = Now();
    asleep_until_ = std::min({now + *longest, engine_.next_timer(), deadline});
    span = asleep_until_ - now;
    asleep_for_ = latch;
    engine_.has_slept_ = true;
    if (latch != nullptr) latch->has_sleeper_ = true;
    asleep_ = &poller;
  }
  if (!SleepOn(poller.descriptors, span) && span == kMaxSleep) ++unwoken_sleeps_;
  ClearIfReady(poller.descriptors[0]);
  const Poller* self = &poller;
  asleep_.compare_exchange_strong(self, nullptr);
}

std::optional<Nanos> Pollers::Arm(Poller& poller) {
  if (engine_.has_queued_work()) return std::nullopt;
  poller.descriptors.assign(1, {poller.bell.get(), POLLIN, 0});
  Nanos span = kMaxSleep;
  for (ProgressEngine::Source* source : engine_.sources_) {
    std::optional<int> fd;
    for (int attempt = 0; attempt < kArmAttempts && !(fd = source->Arm()); ++attempt) {
      if (!source->Poll()) continue;
      poller.backoff = kMinBackoff;  // Work arrived just now.
      return std::nullopt;
    }
    if (fd) {
      poller.descriptors.push_back({*fd, POLLIN, 0});
    } else {
      span = poller.backoff;
    }
  }
  if (engine_.has_queued_work()) return std::nullopt;
  poller.backoff = span == kMaxSleep ? kMinBackoff : std::min(2 * span, kMaxBackoff);
  return engine_.watching() ? std::min(span, kWatchInterval) : span;
}

}  // namespace tensorferry
