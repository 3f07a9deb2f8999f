#include "runtime/pools/lease_renewer.h"

namespace tensorferry {

void LeaseRenewer::Renewal::Schedule() {
  timer.Set(Now() +
            std::clamp<Nanos>(ttl / 4, std::chrono::milliseconds(1), std::chrono::seconds(5)));
}

void LeaseRenewer::Keep(std::shared_ptr<const OpenedPool> pool, uint64_t lease_id,
                        const PeerCall& claim) {
  v1::LeaseTerms terms;
  if (renewals_.contains(lease_id) || !terms.ParseFromString(claim.answer())) return;
  renewals_[lease_id] =
      std::make_shared<Renewal>(*this, std::move(pool), lease_id, Nanos(terms.ttl_ns()));
  renewals_[lease_id]->Schedule();
}

void LeaseRenewer::Drop(uint64_t lease_id) { renewals_.erase(lease_id); }

void LeaseRenewer::OnClosed(const absl::Status& /*status*/) { renewals_.clear(); }

void LeaseRenewer::Renew(uint64_t lease_id) {
  const std::shared_ptr<Renewal>& renewal = renewals_.at(lease_id);
  const std::shared_ptr<PeerCall> call = renewal->pool->MakeClaim(engine_, lease_id);
  // The call needs no deadline: it ends if the link fails or the owner freezes.
  port_->Continue(*call, renewal->pool->owner(), absl::InfiniteDuration());
  call->Then([this, lease_id, call, wanted = std::weak_ptr(renewal)]() REQUIRES_ENGINE {
    const std::shared_ptr<Renewal> kept = wanted.lock();
    if (kept == nullptr) return;
    if (call->status().ok()) kept->renewed = Now();
    const bool may_recover =
        absl::IsUnavailable(call->status()) && Now() - kept->renewed < kept->ttl;
    call->status().ok() || may_recover ? kept->Schedule() : Drop(lease_id);
  });
}

}  // namespace tensorferry
