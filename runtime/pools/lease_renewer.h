#pragma once

#include <map>
#include <memory>

#include "runtime/calls/call_table.h"
#include "runtime/pools/opened_pool.h"

namespace tensorferry {

// Renews the leases that this worker has claimed in one session, each on a timer. Its WorkerSession
// owns it and uses it under the engine lock. It is a CallService only to hear of the session's end.
class LeaseRenewer : public CallService {
 public:
  LeaseRenewer(std::shared_ptr<ProgressEngine> engine, std::shared_ptr<SessionPort> port)
      : engine_(std::move(engine)), port_(std::move(port)) {}

  // Starts renewing a lease that `claim` has just claimed.
  void Keep(std::shared_ptr<const OpenedPool> pool, uint64_t lease_id, const PeerCall& claim)
      REQUIRES_ENGINE;
  void Drop(uint64_t lease_id) REQUIRES_ENGINE;

  void OnClosed(const absl::Status& status) override REQUIRES_ENGINE;

 private:
  struct Renewal {
    Renewal(LeaseRenewer& renewer, std::shared_ptr<const OpenedPool> pool, uint64_t lease_id,
            Nanos ttl)
        : pool(std::move(pool)),
          ttl(ttl),
          timer(*renewer.engine_,
                [&renewer, lease_id]() REQUIRES_ENGINE { renewer.Renew(lease_id); }) {}
    void Schedule() REQUIRES_ENGINE;

    const std::shared_ptr<const OpenedPool> pool;
    const Nanos ttl;
    Instant renewed = Now();
    ProgressEngine::Timer timer;
  };

  void Renew(uint64_t lease_id) REQUIRES_ENGINE;

  const std::shared_ptr<ProgressEngine> engine_;
  const std::shared_ptr<SessionPort> port_;
  std::map<uint64_t, std::shared_ptr<Renewal>> renewals_;
};

}  // namespace tensorferry
