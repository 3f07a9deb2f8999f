#pragma once

#include <list>

#include "control/master/worker_registry.h"

namespace tensorferry {

// Tells coordinators of lame ducks, and workers to go. Not thread-safe. It has no clock of its own.
class Dismissals {
 public:
  explicit Dismissals(Roster& roster) : roster_(roster) {}

  void AwaitLameDucks(const CallTimes& times, const Reply<v1::AwaitLameDucksResponse>& reply);
  void ShutdownWorkers(const v1::ShutdownWorkersRequest& request, const CallTimes& times,
                       const Reply<v1::ShutdownWorkersResponse>& reply);

  void Tick(Instant now);
  // Answers everything that waits.
  void Shutdown() { Tick(kNever); }

 private:
  struct Coordinator {
    Instant deadline;
    Reply<v1::AwaitLameDucksResponse> reply;
  };

  Roster& roster_;
  std::list<Coordinator> coordinators_;
};

absl::Status CheckMayShutDown(const CallTimes& call);

}  // namespace tensorferry
