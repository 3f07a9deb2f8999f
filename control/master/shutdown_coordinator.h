#pragma once

#include <list>

#include "control/master/worker_registry.h"

namespace tensorferry {

// Tells coordinators of lame ducks, and workers to go. Not thread-safe. It has no clock of its own.
class ShutdownCoordinator {
 public:
  explicit ShutdownCoordinator(WorkerRegistry& registry) : registry_(registry) {}

  void AwaitLameDucks(const RpcContext& rpc, const Reply<v1::AwaitLameDucksResponse>& reply);
  void ShutdownWorkers(const v1::ShutdownWorkersRequest& request, const RpcContext& rpc,
                       const Reply<v1::ShutdownWorkersResponse>& reply);

  void Tick(Instant now);
  // Answers everything that waits.
  void Shutdown() { Tick(kNever); }

 private:
  struct Waiter {
    Instant deadline;
    Reply<v1::AwaitLameDucksResponse> reply;
  };

  WorkerRegistry& registry_;
  std::list<Waiter> waiters_;
};

absl::Status CheckMayShutDown(const RpcContext& rpc);

}  // namespace tensorferry
