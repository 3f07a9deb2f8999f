#include "dataplane/engine/progress_engine.h"

#include "base/usable_cores.h"
#include "dataplane/engine/pollers.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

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
  engine_.pollers_->WakeBy(when);
}

void ProgressEngine::Timer::Cancel() {
  if (entry_) engine_.timers_.erase(*entry_);
  entry_.reset();
}

ProgressEngine::ProgressEngine() : ProgressEngine(CpuQuota()) {}

ProgressEngine::ProgressEngine(std::optional<double> cpu_quota)
    : pollers_(std::make_unique<Pollers>(*this, cpu_quota)) {}

ProgressEngine::~ProgressEngine() { Stop(); }

bool ProgressEngine::Await(Latch& latch, Instant deadline) {
  return pollers_->Await(latch, deadline);
}

bool ProgressEngine::BindBackground(const cpu_set_t& cpus) {
  return pollers_->BindBackground(cpus);
}

uint64_t ProgressEngine::unwoken_sleeps() const { return pollers_->unwoken_sleeps(); }

void ProgressEngine::Stop() {
  if (!pollers_->Stop()) return;
  {
    const Lock lock(*this);
    next_round_.clear();
  }
  callback_thread_.Stop();
}

void ProgressEngine::Add(Source* source) {
  sources_.push_back(source);
  pollers_->Wake();
}

void ProgressEngine::Remove(Source* source) {
  std::erase(sources_, source);
  pollers_->Wake();
}

void ProgressEngine::Open(Latch& latch) {
  latch.open_ = true;
  if (latch.has_sleeper_) pollers_->WakeFor(latch);
}

void ProgressEngine::NextRound(QueuedClosure task) {
  AssertLocked();
  next_round_.push_back(std::move(task));
  pollers_->Wake();
}

void ProgressEngine::Watch(std::function<bool()> check) {
  watched_.push_back(std::move(check));
  pollers_->Wake();
}

void ProgressEngine::KeepAwake() { pollers_->KeepAwake(); }

SpinPause ProgressEngine::PauseSpinning() {
  ++spin_pauses_;
  return SpinPause([this] { --spin_pauses_; });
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
  has_slept_ = false;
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

}  // namespace tensorferry
