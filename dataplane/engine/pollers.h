#pragma once

#include <poll.h>

#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "base/system.h"
#include "dataplane/engine/followers.h"
#include "dataplane/engine/progress_engine.h"
#include "dataplane/engine/spin_policy.h"

namespace tensorferry {

// Decides which thread polls an engine, and puts that thread to sleep on the sources' descriptors.
//
// The first user to wait polls, and any others follow: they sleep until their latches open. The
// "ferry-progress" thread stands by while a user polls, and for a moment afterwards.
class Pollers {
 public:
  using Latch = ProgressEngine::Latch;

  // Throws if descriptors or threads have run out.
  Pollers(ProgressEngine& engine, std::optional<double> cpu_quota);

  // As ProgressEngine describes them.
  bool Await(Latch& latch, Instant deadline);
  bool BindBackground(const cpu_set_t& cpus);
  void KeepAwake();
  uint64_t unwoken_sleeps() const { return unwoken_sleeps_; }

  // Ends the background thread. False if that was done before.
  bool Stop();
  // These wake whoever sleeps on the sources: always, if it would sleep past `when`, or if it waits
  // for `latch`, as followers may too.
  void Wake();
  void WakeBy(Instant when) REQUIRES_ENGINE;
  void WakeFor(const Latch& latch) REQUIRES_ENGINE;

 private:
  // What the background thread has, and the users have in turn.
  struct Poller {
    explicit Poller(std::optional<double> cpu_quota);
    void Ring() const;

    const FileDescriptor bell;  // An eventfd, which only this poller reads.
    SpinPolicy policy;
    Nanos backoff;
    std::vector<pollfd> descriptors;
  };

  // Returns when it stopped.
  Instant PollAsUser(Latch& latch, Instant deadline);
  void StopPollingAsUser(Instant now, bool timed_out);
  void Follow(Latch& latch, Instant deadline);
  void HandOver();

  void RunBackground();
  Instant TakeOverAt() const;
  void StandBy(Nanos span);

  bool MayPoll(const Poller& poller) const { return &poller == &user_ || !user_polling_; }
  // Whether it found work. These keep `now` up to date.
  bool Poll(Poller& poller, Instant& now);
  // Between two polls. Returns false if the poller is to sleep.
  bool Spin(Poller& poller, bool found_work, Instant& now);
  static void Yield(Poller& poller, Instant& now);
  void Sleep(Poller& poller, Latch* latch, Instant deadline);
  // How long it may sleep, or nothing if there is work.
  std::optional<Nanos> Arm(Poller& poller) REQUIRES_ENGINE;

  ProgressEngine& engine_;
  Poller user_;
  Poller background_;
  std::atomic<bool> bulk_ = false;
  std::atomic<bool> stopping_ = false;

  std::atomic<const Poller*> asleep_ = nullptr;
  Instant asleep_until_ GUARDED_BY_ENGINE;
  const Latch* asleep_for_ GUARDED_BY_ENGINE = nullptr;
  std::atomic<uint64_t> unwoken_sleeps_ = 0;

  std::atomic<bool> user_polling_ = false;
  std::atomic<Instant> user_left_at_{};
  std::atomic<bool> user_timed_out_ = false;
  // A timerfd that ends the background thread's stand-by. Users keep putting it off, which costs
  // far less than waking that thread to see whether they have stopped.
  const FileDescriptor alarm_;
  std::atomic<Instant> alarm_due_{};

  Followers followers_;
  std::atomic<int> following_ = 0;
  std::atomic<uint64_t> ever_followed_ = 0;

  std::thread thread_;
};

}  // namespace tensorferry
