#include "dataplane/engine/progress_engine.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// Longer than a sleeping peer takes to wake and answer, or a slow exchange would stay slow.
constexpr Nanos kSpin = 200us;
constexpr Nanos kBulkSpin = 2ms;
// From here on a poller offers its core to others, who may be the ones that it waits for. That is a
// system call, so a round trip over TCP should be over by then.
constexpr Nanos kYieldAfter = 30us;
// While users poll, the background thread looks this often whether they have stopped. Waking it
// whenever one does would cost more than the transfer.
constexpr Nanos kStandby = 500us;
// The background thread takes over this long after a user's wait has ended. A user can post a few
// hundred transfers meanwhile, during which two pollers would only contend.
constexpr Nanos kTakeOverAfter = 400us;
// A user whose wait timed out may poll too rarely for a large transfer, so it takes over sooner.
constexpr Nanos kTakeOverAfterTimeout = 50us;
constexpr Nanos kTimeSlice = 4ms;
// For sources that cannot signal, such as a full queue to a frozen peer.
constexpr Nanos kMinBackoff = 50us;
constexpr Nanos kMaxBackoff = 5ms;
constexpr Nanos kWatchInterval = 100us;
// Bounds the harm of a wake-up that a transport loses.
constexpr Nanos kMaxSleep = 250ms;

// fds[0] is the engine's own wake-up.
void SleepOn(std::vector<pollfd> fds, Nanos span) {
  const timespec timeout = absl::ToTimespec(absl::FromChrono(std::max(span, 0ns)));
  if (ppoll(fds.data(), fds.size(), &timeout, nullptr) > 0 && fds[0].revents != 0) {
    eventfd_t count = 0;
    eventfd_read(fds[0].fd, &count);
  }
}

// A task may add more, and those are left in `tasks`.
void RunQueued(std::vector<ProgressEngine::QueuedClosure>& tasks) {
  const size_t count = tasks.size();
  if (count == 0) return;
  for (size_t i = 0; i < count; ++i) std::exchange(tasks[i], nullptr)();
  tasks.erase(tasks.begin(), tasks.begin() + static_cast<ptrdiff_t>(count));
}

}  // namespace

ProgressEngine::Lock::Lock(ProgressEngine& engine) : engine_(engine) {
  if (!engine.mutex_.try_lock()) {
    ++engine.contenders_;
    // Most holders only poll once, which is far quicker than sleeping.
    const Instant give_up = Now() + 5us;
    bool locked = false;
    while (!locked && Now() < give_up) locked = engine.mutex_.try_lock();
    if (!locked) engine.mutex_.lock();
    --engine.contenders_;
  }
  if (kCheckLocks) engine.owner_ = std::this_thread::get_id();
}

ProgressEngine::Lock::~Lock() {
  engine_.RunDeferred();
  for (Closure& callback : engine_.callbacks_) engine_.callback_thread_.Post(std::move(callback));
  engine_.callbacks_.clear();
  if (kCheckLocks) engine_.owner_ = std::thread::id();
  if (engine_.unlocked_.empty()) {
    engine_.mutex_.unlock();
    return;
  }
  auto tasks = std::exchange(engine_.unlocked_, {});
  engine_.mutex_.unlock();
  for (QueuedClosure& task : tasks) task();
}

void ProgressEngine::Timer::Set(Instant when) {
  engine_.AssertLocked();
  Cancel();
  if (when >= kNever) return;
  entry_ = engine_.timers_.emplace_hint(engine_.timers_.end(), when, this);
  if (when < engine_.asleep_until_) engine_.WakeIfAsleep();
}

void ProgressEngine::Timer::Cancel() {
  if (entry_) engine_.timers_.erase(*entry_);
  entry_.reset();
}

ProgressEngine::ProgressEngine() : wake_fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  // As std::thread does, so that one CatchExhaustion covers both.
  if (!wake_fd_.valid()) throw std::system_error(errno, std::generic_category());
  background_ = std::thread([this] { RunBackground(); });
}

ProgressEngine::~ProgressEngine() { Stop(); }

bool ProgressEngine::BindBackground(const cpu_set_t& cpus) {
  return pthread_setaffinity_np(background_.native_handle(), sizeof(cpus), &cpus) == 0;
}

void ProgressEngine::Stop() {
  if (stopping_.exchange(true)) return;
  Wake();
  background_.join();
  {
    const MutexLock lock(sleepers_mutex_);
    latch_opened_.NotifyAll();
  }
  {
    const Lock lock(*this);
    next_round_.clear();
  }
  callback_thread_.Stop();
}

void ProgressEngine::Add(Source* source) {
  sources_.push_back(source);
  WakeIfAsleep();
}

void ProgressEngine::Remove(Source* source) {
  std::erase(sources_, source);
  WakeIfAsleep();
}

void ProgressEngine::Open(Latch& latch) {
  latch.open_ = true;
  if (!latch.has_sleeper_) return;
  const MutexLock lock(sleepers_mutex_);
  latch_opened_.NotifyAll();
}

void ProgressEngine::NextRound(QueuedClosure task) {
  AssertLocked();
  next_round_.push_back(std::move(task));
  WakeIfAsleep();
}

void ProgressEngine::Watch(std::function<bool()> check) {
  watched_.push_back(std::move(check));
  WakeIfAsleep();
}

void ProgressEngine::KeepAwake() {
  bulk_.store(true, std::memory_order_relaxed);
  WakeIfAsleep();
}

void ProgressEngine::Drain() {
  constexpr int kMaxRounds = 64;
  draining_ = true;
  for (int round = 0; round < kMaxRounds && PollOnce(Now()); ++round) RunDeferred();
  draining_ = false;
}

bool ProgressEngine::PollOnce(Instant now) {
  polled_at_ = now;
  bool progressed = !next_round_.empty();
  RunQueued(next_round_);
  for (Source* source : sources_) progressed |= source->Poll();
  for (auto check = watched_.begin(); check != watched_.end();) {
    const bool over = (*check)();
    check = over ? watched_.erase(check) : std::next(check);
    progressed |= over;
  }
  while (!timers_.empty() && timers_.begin()->first <= now) {
    Timer* timer = timers_.begin()->second;
    timer->Cancel();
    timer->task_();
  }
  return progressed;
}

void ProgressEngine::RunDeferred() {
  while (!deferred_.empty() || !retired_.empty()) {
    RunQueued(deferred_);
    while (deferred_.empty() && !retired_.empty()) {
      const std::shared_ptr<const void> last = std::move(retired_.back());
      retired_.pop_back();
    }
  }
}

template <typename Predicate>
bool ProgressEngine::Spin(Predicate finished, Instant& now) {
  now = Now();
  Instant last_progress = now;
  while (true) {
    bool progressed = false;
    {
      const Lock lock(*this);
      progressed = PollOnce(now);
    }
    now = Now();
    if (finished(now)) return true;
    if (progressed) last_progress = now;
    const Nanos idle = now - last_progress;
    if (idle > (bulk_.load(std::memory_order_relaxed) ? kBulkSpin : kSpin)) {
      bulk_.store(false, std::memory_order_relaxed);
      return false;
    }
    if (idle > kYieldAfter) std::this_thread::yield();
    // A mutex is not fair: without this, a poller would retake it before anyone else woke.
    while (contenders_.load(std::memory_order_relaxed) > 0 && Now() < now + kSpin) {
      std::this_thread::yield();
    }
  }
}

bool ProgressEngine::Await(Latch& latch, Instant deadline) {
  const auto finished = [&](Instant time) { return latch.is_open() || time >= deadline; };
  if (latch.is_open()) return true;

  if (!user_polling_.exchange(true)) {
    WakeIfAsleep();  // So that it stands by, and takes over what this call leaves behind.
    Instant now;
    const bool done = Spin(finished, now);
    const bool hand_over = !done || sleepers_ > 0;
    user_left_at_.store(hand_over ? Instant() : now, std::memory_order_relaxed);
    user_timed_out_.store(!latch.is_open(), std::memory_order_relaxed);
    user_polling_ = false;
    if (hand_over || wake_on_leaving_) Wake();
    if (done) return latch.is_open();
  }

  {
    const MutexLock lock(sleepers_mutex_);
    latch.has_sleeper_ = true;
    ++sleepers_;
    latch_opened_.WaitUntil(sleepers_mutex_, deadline, [&] { return latch.open_ || stopping_; });
    --sleepers_;
  }
  // After Stop nobody else polls, and a connection that is slow to close may still hold the buffer.
  for (Instant now = Now(); !finished(now) && !Spin(finished, now);)
    std::this_thread::sleep_for(kMaxBackoff);
  return latch.is_open();
}

bool ProgressEngine::UserIsPolling() {
  const Nanos gone =
      user_timed_out_.load(std::memory_order_relaxed) ? kTakeOverAfterTimeout : kTakeOverAfter;
  return user_polling_ || Now() - user_left_at_.load(std::memory_order_relaxed) < gone;
}

bool ProgressEngine::MayStandBy(Instant now) {
  // A user who left only just now may be waiting for this very core, and would lose a time slice.
  if (now - user_left_at_.load(std::memory_order_relaxed) < kTimeSlice) std::this_thread::yield();
  return user_polling_ || stopping_;
}

void ProgressEngine::StandBy() {
  const Instant left_before = user_left_at_;
  const bool between_waits = !user_polling_;
  SleepOn({{wake_fd_.get(), POLLIN, 0}}, between_waits ? left_before + kStandby - Now() : kStandby);
  if (user_left_at_.load() != left_before) return;
  // The user is in one long wait. A wake-up at its end costs less than checking again and again.
  wake_on_leaving_ = true;
  if (user_polling_ && !stopping_) SleepOn({{wake_fd_.get(), POLLIN, 0}}, kMaxSleep);
  wake_on_leaving_ = false;
}

void ProgressEngine::RunBackground() {
  pthread_setname_np(pthread_self(), "ferry-progress");
  Nanos backoff = kMinBackoff;
  while (!stopping_) {
    if (UserIsPolling()) {
      StandBy();
      continue;
    }
    bool progressed = false;
    {
      const Lock lock(*this);
      progressed = PollOnce(Now());
    }
    if (progressed) {
      backoff = kMinBackoff;
      Instant now;
      if (Spin(std::bind_front(&ProgressEngine::MayStandBy, this), now)) continue;
    }
    SleepUntilWork(backoff);
  }
}

void ProgressEngine::SleepUntilWork(Nanos& backoff) {
  std::vector<pollfd> fds = {{wake_fd_.get(), POLLIN, 0}};
  Nanos span = kMaxSleep;
  {
    const Lock lock(*this);
    if (!next_round_.empty()) return;
    for (Source* source : sources_) {
      if (const std::optional<int> fd = source->Arm()) {
        fds.push_back({*fd, POLLIN, 0});
      } else if (source->Poll()) {  // Work arrived just now.
        backoff = kMinBackoff;
        return;
      } else {
        span = backoff;
      }
    }
    if (!deferred_.empty()) return;
    backoff = span == kMaxSleep ? kMinBackoff : std::min(2 * backoff, kMaxBackoff);
    if (watching()) span = std::min(span, kWatchInterval);
    const Instant now = Now();
    if (!timers_.empty()) span = std::min(span, timers_.begin()->first - now);
    asleep_until_ = now + span;
    asleep_ = true;
  }
  if (!user_polling_) SleepOn(std::move(fds), span);
  asleep_ = false;
}

void ProgressEngine::Wake() { eventfd_write(wake_fd_.get(), 1); }

void ProgressEngine::WakeIfAsleep() {
  if (asleep_ && asleep_.exchange(false)) Wake();
}

}  // namespace tensorferry
