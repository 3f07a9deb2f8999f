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

  // Renews the lease once `claim`, which has begun, succeeds, unless Drop comes first.
  void Keep(const std::shared_ptr<const OpenedPool>& pool, const Ticket& ticket,
            const std::shared_ptr<PeerCall>& claim) REQUIRES_ENGINE;
  void Drop(const OpenedPool& pool, const Ticket& ticket) REQUIRES_ENGINE;

  void OnClosed(const absl::Status& status) override REQUIRES_ENGINE;

 private:
  using Name = std::pair<uint64_t, Ticket>;  // With the pool's id: a ticket may serve in several.

  struct Renewal {
    Renewal(LeaseRenewer& renewer, std::shared_ptr<const OpenedPool> pool, const Name& name)
        : pool(std::move(pool)),
          timer(*renewer.engine_, [&renewer, name]() REQUIRES_ENGINE { renewer.Renew(name); }) {}
    bool has_begun() const { return ttl > Nanos(0); }
    void Schedule() REQUIRES_ENGINE;

    const std::shared_ptr<const OpenedPool> pool;
    int claims = 0;  // Those of the user that have not ended.
    Nanos ttl{0};    // From the first that succeeded.
    Instant renewed;
    ProgressEngine::Timer timer;
  };

  void OnClaimed(const Name& name, Renewal& renewal, const PeerCall& claim) REQUIRES_ENGINE;
  void Renew(const Name& name) REQUIRES_ENGINE;

  const std::shared_ptr<ProgressEngine> engine_;
  const std::shared_ptr<SessionPort> port_;
  std::map<Name, std::shared_ptr<Renewal>> renewals_;
};

}  // namespace tensorferry
