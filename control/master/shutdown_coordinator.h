#pragma once

#include <list>

#include "control/master/worker_registry.h"

namespace tensorferry {

// Serves graceful shutdown: it reports lame ducks (workers that want to stop) to waiting clients,
// and tells workers to stop. MasterCore owns it. It runs under the master's mutex.
class ShutdownCoordinator {
 public:
  explicit ShutdownCoordinator(WorkerRegistry& registry) : registry_(registry) {}

  void AwaitLameDucks(const RpcContext& rpc, const Reply<v1::AwaitLameDucksResponse>& reply);
  void ShutdownWorkers(const v1::ShutdownWorkersRequest& request, const RpcContext& rpc,
                       const Reply<v1::ShutdownWorkersResponse>& reply);

  void Tick(Instant now);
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
