#pragma once

#include <functional>
#include <list>

#include "base/ownership.h"
#include "dataplane/engine/progress_engine.h"

namespace tensorferry {

// Lets a few of one worker's probes run at a time. Setting up queue pairs is slow, so a thousand
// probes at once would all time out. The LinkManager owns it. Used under the engine lock.
class ProbeQueue {
 public:
  using Ticket = Guard<struct ProbeTicketTag>;

  static constexpr size_t kMaxRunning = 32;

  explicit ProbeQueue(ProgressEngine& engine)
      : timer_(engine, [this]() REQUIRES_ENGINE { Admit(); }) {}

  // Calls `start` from a later poll, unless the result is dropped first. The turn lasts until it
  // is dropped, or for `longest`: the peer's half of the probe may be waiting in a queue too.
  Ticket Enter(Nanos longest, std::function<void()> start) REQUIRES_ENGINE;
  void NoteSuccess() REQUIRES_ENGINE;
  // Whether a probe succeeded that lately while others had to wait.
  bool WasBusyWithin(Nanos span) const { return Now() - busy_at_ < span; }

 private:
  struct Turn {
    std::function<void()> start;
    Nanos longest;
    Instant ends = kNever;
    std::list<Turn>* list;
  };

  void Admit() REQUIRES_ENGINE;

  std::list<Turn> waiting_;
  std::list<Turn> running_;
  std::list<Turn> overdue_;
  Instant busy_at_;
  ProgressEngine::Timer timer_;
};

}  // namespace tensorferry
