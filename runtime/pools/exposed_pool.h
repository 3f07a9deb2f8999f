#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "devices/allocation_check.h"
#include "devices/gpu.h"
#include "runtime/calls/served_call.h"
#include "runtime/pools/paged_tensor.h"
#include "runtime/rendezvous/completion.h"
#include "tensor/block_index.h"
#include "tensorferry/pool.h"

namespace tensorferry {

// The error for a peer that uses a lease after it has ended.
absl::Status LeaseEnded(LeaseEnd how);

// What a worker's status shows of a lease.
struct LeaseState {
  std::string ticket;
  size_t blocks = 0;
  std::vector<uint64_t> holders;  // Members that have claimed or used it, and not released it.
  Instant since;
  bool claimed = false;
};

// The owner's record of lent blocks, used under the engine lock. Its ExposedPool and the user's
// handle share it. A lease first ends, and is returned to its owner once no call uses its blocks.
class Lease : public std::enable_shared_from_this<Lease> {
 public:
  Lease(ProgressEngine& engine, std::shared_ptr<const BlockIndex> index, GpuEvents earlier_work,
        const LeaseOptions& options);
  // Starts the clock. `on_end` is called once, when the lease ends.
  void Begin(std::function<void(LeaseEnd)> on_end) REQUIRES_ENGINE;

  const std::shared_ptr<const BlockIndex>& index() const { return index_; }
  const GpuEvents& earlier_work() const { return earlier_work_; }
  Nanos ttl() const { return ttl_; }

  // For peers.
  absl::Status CheckUsableBy(uint64_t member_id) REQUIRES_ENGINE;
  absl::Status CheckCovers(const BlockIndex& index) REQUIRES_ENGINE;
  void Use(ServedCall& call) REQUIRES_ENGINE;
  void Claim(uint64_t member_id) REQUIRES_ENGINE;
  void Release(uint64_t member_id) REQUIRES_ENGINE;
  void OnDeparted(uint64_t member_id) REQUIRES_ENGINE;

  // For the owner.
  void Revoke() REQUIRES_ENGINE { Abort(LeaseEnd::kRevoked); }
  void Watch(const std::shared_ptr<Signal<LeaseEnd>>& watcher) REQUIRES_ENGINE;
  LeaseState Describe(std::string ticket) const REQUIRES_ENGINE;

 private:
  void OnTimer() REQUIRES_ENGINE;
  // Ends the lease and fails its calls.
  void Abort(LeaseEnd how) REQUIRES_ENGINE;
  void End(LeaseEnd how) REQUIRES_ENGINE;

  const std::shared_ptr<const BlockIndex> index_;
  const GpuEvents earlier_work_;
  const Nanos ttl_;
  const size_t readers_;
  std::vector<int64_t> sorted_;  // The block numbers, once CheckCovers has needed them.
  std::function<void(LeaseEnd)> on_end_;

  const Instant since_ = Now();
  Instant expiry_;
  bool claimed_ = false;
  bool extended_ = false;  // OnTimer has put off the expiry once.
  ProgressEngine::Timer timer_;
  std::set<uint64_t> holders_;   // Members that have claimed or used it.
  std::set<uint64_t> finished_;  // Members that have released it, or departed with it.
  bool reader_died_ = false;
  CallSet calls_;

  std::optional<LeaseEnd> end_;
  bool returned_ = false;
  std::vector<std::shared_ptr<Signal<LeaseEnd>>> watchers_;
};

// The owner's end of a pool: it lends blocks and serves peers' reads and writes. The user's Pool
// and the session's PoolTable share it.
class ExposedPool {
 public:
  ExposedPool(std::string name, std::vector<PagedTensor> layers, GpuEvents earlier_work,
              const ExposeOptions& options);
  uint64_t id() const { return id_; }
  const std::string& name() const { return name_; }
  const std::vector<PagedTensor>& layers() const { return layers_; }
  const std::string& layout() const { return layout_; }  // A serialised PoolLayout.
  absl::Status CheckIndex(const BlockIndex& index) const;

  // Begins the lease and returns its ticket.
  absl::StatusOr<std::string> Lend(const std::shared_ptr<Lease>& lease) REQUIRES_ENGINE;
  size_t CountLeases() const REQUIRES_ENGINE { return leases_.size(); }
  void ForEachLease(const std::function<void(const LeaseState&)>& visit) const REQUIRES_ENGINE;
  // Refuses later leases with `status`, and fails every call. Repeatable.
  void Close(const absl::Status& status) REQUIRES_ENGINE;
  void WhenUnused(ProgressEngine::Closure then) REQUIRES_ENGINE {
    calls_.WhenEmpty(std::move(then));
  }

  // Peers' requests. If one returns an error, the caller must fail the call with it.
  absl::Status Move(ServedCall& call, const v1::MoveBlocks& move) REQUIRES_ENGINE;
  absl::Status Claim(ServedCall& call, uint64_t lease_id) REQUIRES_ENGINE;
  void Release(ServedCall& call, uint64_t lease_id) REQUIRES_ENGINE;
  void OnDeparted(uint64_t member_id) REQUIRES_ENGINE;

 private:
  using Leases = absl::flat_hash_map<uint64_t, std::shared_ptr<Lease>>;

  absl::StatusOr<std::shared_ptr<Lease>> FindLease(uint64_t lease_id, uint64_t member_id)
      REQUIRES_ENGINE;
  absl::StatusOr<Payload> Select(const v1::MoveBlocks& move, Lease* lease) const REQUIRES_ENGINE;

  const uint64_t id_ = RandomId();
  const std::string name_;
  const std::vector<PagedTensor> layers_;
  const GpuEvents earlier_work_;
  const ExposeOptions options_;
  std::string layout_;
  std::vector<AllocationCheck> gpu_memory_;  // By layer.

  Leases leases_ GUARDED_BY_ENGINE;  // A lease erases itself as it ends, so loops use a copy.
  absl::flat_hash_map<uint64_t, LeaseEnd> ended_ GUARDED_BY_ENGINE;
  std::deque<uint64_t> ended_in_order_ GUARDED_BY_ENGINE;
  CallSet calls_;
  absl::Status closed_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
