#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "devices/allocation_check.h"
#include "devices/gpu.h"
#include "runtime/calls/served_call.h"
#include "runtime/pools/lease.h"
#include "runtime/pools/paged_tensor.h"
#include "runtime/pools/ticket_book.h"
#include "tensor/block_index.h"
#include "tensorferry/pool.h"

namespace tensorferry {

// The owner's end of a pool: it lends blocks and serves peers' reads and writes. The user's Pool
// and the session's PoolTable share it.
class ExposedPool {
 public:
  ExposedPool(ProgressEngine& engine, std::string name, std::vector<PagedTensor> layers,
              GpuEvents earlier_work, const ExposeOptions& options);
  uint64_t id() const { return id_; }
  const std::string& name() const { return name_; }
  const std::vector<PagedTensor>& layers() const { return layers_; }
  const std::string& layout() const { return layout_; }  // A serialised PoolLayout.
  absl::Status CheckIndex(const BlockIndex& index) const;

  // Begins the lease, and serves the calls that waited for it. Under a ticket that has expired, the
  // lease ends at once, so that the owner gets its blocks back in the usual way.
  absl::Status Lend(const Ticket& ticket, const std::shared_ptr<Lease>& lease) REQUIRES_ENGINE;
  size_t CountLeases() const REQUIRES_ENGINE { return leases_.size(); }
  void ForEachLease(const std::function<void(const LeaseState&)>& visit) const REQUIRES_ENGINE;
  // Fails the calls that wait for a lease, now and later.
  void StopWaiting(const absl::Status& status) REQUIRES_ENGINE { tickets_.Close(status); }
  // Refuses later leases with `status`, and fails every call. Repeatable.
  void Close(const absl::Status& status) REQUIRES_ENGINE;
  void WhenUnused(ProgressEngine::Closure then) REQUIRES_ENGINE {
    calls_.WhenEmpty(std::move(then));
  }

  // Serves a read, write or claim. The caller must fail the call with any error.
  absl::Status Serve(ServedCall& call) REQUIRES_ENGINE;
  void Release(const Ticket& ticket, uint64_t member_id) REQUIRES_ENGINE;
  void OnDeparted(uint64_t member_id) REQUIRES_ENGINE;

 private:
  using Leases = std::map<Ticket, std::shared_ptr<Lease>>;

  void NoteEnd(const Ticket& ticket, LeaseEnd how) REQUIRES_ENGINE;
  void CatchUp(Lease& lease, const EarlyUse& early) REQUIRES_ENGINE;
  // For a call whose ticket has no lease now: it waits for one, or this says why it cannot.
  absl::Status AwaitLease(const Ticket& ticket, ServedCall& call) REQUIRES_ENGINE;
  absl::Status Move(ServedCall& call, const v1::MoveBlocks& move,
                    const std::shared_ptr<Lease>& lease) REQUIRES_ENGINE;
  absl::StatusOr<Payload> Select(const v1::MoveBlocks& move, Lease* lease) const REQUIRES_ENGINE;

  const uint64_t id_ = RandomId();
  const std::string name_;
  const std::vector<PagedTensor> layers_;
  const GpuEvents earlier_work_;
  const ExposeOptions options_;
  std::string layout_;
  std::vector<AllocationCheck> gpu_memory_;  // By layer.

  Leases leases_ GUARDED_BY_ENGINE;  // A lease erases itself as it ends, so loops use a copy.
  TicketBook tickets_;
  // Of the tickets that this pool made itself.
  absl::flat_hash_map<uint64_t, LeaseEnd> ended_ GUARDED_BY_ENGINE;
  std::deque<uint64_t> ended_in_order_ GUARDED_BY_ENGINE;
  CallSet calls_;
  absl::Status closed_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
