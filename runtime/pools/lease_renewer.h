#pragma once

#include <map>
#include <memory>

#include "runtime/calls/call_table.h"
#include "runtime/pools/opened_pool.h"

namespace tensorferry {

// Renews the leases that one worker has claimed in one session. Used under the engine's lock.
class LeaseRenewer : public CallService {
 public:
  LeaseRenewer(std::shared_ptr<ProgressEngine> engine, std::shared_ptr<SessionPort> port)
      : engine_(std::move(engine)), port_(std::move(port)) {}

  // `claim` has just succeeded.
  void Keep(std::shared_ptr<const OpenedPool> pool, uint64_t lease_id, const PeerCall& claim);
  void Drop(uint64_t lease_id);

  bool Serve(ServedCall& /*call*/) override { return false; }
  void OnCallerLost(uint64_t /*member_id*/, bool /*departed*/) override {}
  void OnClosed(const absl::Status& status) override;
  size_t CountUnfinished() const override { return 0; }

 private:
  struct Renewal {
    Renewal(LeaseRenewer& renewer, std::shared_ptr<const OpenedPool> pool, uint64_t lease_id,
            Nanos ttl)
        : pool(std::move(pool)),
          ttl(ttl),
          timer(*renewer.engine_, [&renewer, lease_id] { renewer.Renew(lease_id); }) {}
    void Schedule();

    const std::shared_ptr<const OpenedPool> pool;
    const Nanos ttl;
    Instant renewed = Now();
    ProgressEngine::Timer timer;
  };

  void Renew(uint64_t lease_id);

  const std::shared_ptr<ProgressEngine> engine_;
  const std::shared_ptr<SessionPort> port_;
  std::map<uint64_t, std::shared_ptr<Renewal>> renewals_;
};

}  // namespace tensorferry
