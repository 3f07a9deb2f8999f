#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "runtime/pools/lease.h"
#include "runtime/pools/paged_tensor.h"

namespace tensorferry {

// The owner's end of a pool: it lends blocks and serves peers' reads and writes. The user's Pool
// and the session's PoolTable share it.
class ExposedPool {
 public:
  ExposedPool(std::string name, std::vector<PagedTensor> layers, GpuEvents earlier_work,
              const ExposeOptions& options);
  uint64_t id() const { return id_; }
  const std::string& name() const { return name_; }
  const std::string& layout() const { return layout_; }  // A serialised PoolLayout.
  absl::Status CheckIndex(const BlockIndex& index) const;

  // Begins the lease and returns its ticket.
  absl::StatusOr<std::string> Lend(const std::shared_ptr<Lease>& lease) REQUIRES_ENGINE;
  size_t CountLeases() const REQUIRES_ENGINE { return leases_.size(); }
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

  Leases leases_ GUARDED_BY_ENGINE;  // A lease erases itself as it ends, so loops use a copy.
  absl::flat_hash_map<uint64_t, LeaseEnd> ended_ GUARDED_BY_ENGINE;
  std::deque<uint64_t> ended_in_order_ GUARDED_BY_ENGINE;
  CallSet calls_;
  absl::Status closed_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
