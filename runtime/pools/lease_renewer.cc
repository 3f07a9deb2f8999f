#include "runtime/pools/lease_renewer.h"

namespace tensorferry {

void LeaseRenewer::Renewal::Schedule() {
  timer.Set(Now() +
            std::clamp<Nanos>(ttl / 4, std::chrono::milliseconds(1), std::chrono::seconds(5)));
}

void LeaseRenewer::Keep(const std::shared_ptr<const OpenedPool>& pool, const Ticket& ticket,
                        const std::shared_ptr<PeerCall>& claim) {
  const Name name{pool->id(), ticket};
  std::shared_ptr<Renewal>& renewal = renewals_[name];
  if (renewal == nullptr) renewal = std::make_shared<Renewal>(*this, pool, name);
  ++renewal->claims;
  claim->Then([this, name, claim, wanted = std::weak_ptr(renewal)]() REQUIRES_ENGINE {
    if (const std::shared_ptr<Renewal> kept = wanted.lock()) OnClaimed(name, *kept, *claim);
  });
}

void LeaseRenewer::OnClaimed(const Name& name, Renewal& renewal, const PeerCall& claim) {
  --renewal.claims;
  if (renewal.has_begun()) return;
  if (v1::LeaseTerms terms; claim.status().ok() && terms.ParseFromString(claim.answer())) {
    renewal.ttl = std::max(Nanos(terms.ttl_ns()), Nanos(1));
    renewal.renewed = Now();
    renewal.Schedule();
  } else if (renewal.claims == 0) {
    renewals_.erase(name);
  }
}

void LeaseRenewer::Drop(const OpenedPool& pool, const Ticket& ticket) {
  renewals_.erase({pool.id(), ticket});
}

void LeaseRenewer::OnClosed(const absl::Status& /*status*/) { renewals_.clear(); }

void LeaseRenewer::Renew(const Name& name) {
  const std::shared_ptr<Renewal>& renewal = renewals_.at(name);
  const std::shared_ptr<PeerCall> call = renewal->pool->MakeClaim(engine_, name.second);
  // The call needs no deadline: it ends if the link fails or the owner freezes.
  port_->Continue(*call, renewal->pool->owner(), absl::InfiniteDuration());
  call->Then([this, name, call, wanted = std::weak_ptr(renewal)]() REQUIRES_ENGINE {
    const std::shared_ptr<Renewal> kept = wanted.lock();
    if (kept == nullptr) return;
    if (call->status().ok()) kept->renewed = Now();
    const bool may_recover =
        absl::IsUnavailable(call->status()) && Now() - kept->renewed < kept->ttl;
    if (call->status().ok() || may_recover) return kept->Schedule();
    renewals_.erase(name);
  });
}

}  // namespace tensorferry
