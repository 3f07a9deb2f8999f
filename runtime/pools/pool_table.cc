#include "runtime/pools/pool_table.h"

#include "base/status.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {

absl::Status PoolTable::Add(const std::shared_ptr<ExposedPool>& pool) {
  if (rendezvous_.draining()) return ShuttingDown();
  if (!by_name_.emplace(pool->name(), pool).second) {
    return absl::AlreadyExistsError("this worker exposes a pool of that name; close it first");
  }
  by_id_[pool->id()] = pool.get();
  while (const auto open = early_opens_.extract(pool->name()))
    open.mapped()->Answer(pool->layout());
  return absl::OkStatus();
}

void PoolTable::Remove(const ExposedPool& pool) {
  if (by_id_.erase(pool.id()) > 0) by_name_.erase(pool.name());
}

absl::StatusOr<ExposedPool*> PoolTable::Find(uint64_t id) const {
  if (const auto found = by_id_.find(id); found != by_id_.end()) return found->second;
  return absl::AbortedError(
      "the handle is stale: the pool was closed, or its owner replaced; open it again");
}

bool PoolTable::Serve(ServedCall& call) {
  const v1::PeerRequest& request = call.request();
  absl::Status status;
  if (request.has_open_pool()) {
    status = Open(call, request.open_pool().name());
  } else if (request.has_move_blocks()) {
    status = Route(call, request.move_blocks().lease());
  } else if (request.has_claim_lease()) {
    status = Route(call, request.claim_lease());
  } else if (request.has_release_lease()) {
    const absl::StatusOr<ExposedPool*> pool = Find(request.release_lease().pool_id());
    if (pool.ok()) (*pool)->Release(Ticket::From(request.release_lease()), call.caller_id());
    call.Answer();
  } else {
    return false;
  }
  if (!status.ok()) call.Fail(status);
  return true;
}

absl::Status PoolTable::Open(ServedCall& call, const std::string& name) {
  if (const auto found = by_name_.find(name); found != by_name_.end()) {
    call.Answer(found->second->layout());
  } else {
    FERRY_RETURN_IF_ERROR(rendezvous_.CheckServing());
    std::erase_if(early_opens_, [](auto& open) REQUIRES_ENGINE { return open.second->over(); });
    early_opens_.emplace(name, call.shared_from_this());
  }
  return absl::OkStatus();
}

absl::Status PoolTable::Route(ServedCall& call, const v1::LeaseName& lease) {
  if (lease.lease_id() == 0) FERRY_RETURN_IF_ERROR(rendezvous_.CheckServing());
  FERRY_ASSIGN_OR_RETURN(ExposedPool * pool, Find(lease.pool_id()));
  return pool->Serve(call);
}

void PoolTable::OnCallerLost(uint64_t member_id, bool departed) {
  if (!departed) return;
  for (const auto& [id, pool] : by_id_) pool->OnDeparted(member_id);
}

void PoolTable::OnDraining() {
  for (const auto& [name, open] : std::exchange(early_opens_, {}))
    open->Fail(rendezvous_.CheckServing());
  for (const auto& [id, pool] : by_id_) pool->StopWaiting(rendezvous_.CheckServing());
}

void PoolTable::OnClosed(const absl::Status& status) {
  by_id_.clear();
  early_opens_.clear();
  for (const auto& [name, pool] : std::exchange(by_name_, {})) pool->Close(status);
}

size_t PoolTable::CountUnfinished() const {
  size_t count = 0;
  for (const auto& [id, pool] : by_id_) count += pool->CountLeases();
  return count;
}

}  // namespace tensorferry
