#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "runtime/pools/lease.h"
#include "runtime/pools/paged_tensor.h"

namespace tensorferry {

// The owner's end of a pool. Used under the engine's lock.
class ExposedPool {
 public:
  // These need no lock.
  ExposedPool(std::string name, std::vector<PagedTensor> layers, GpuEvents earlier_work,
              const ExposeOptions& options);
  uint64_t id() const { return id_; }
  const std::string& name() const { return name_; }
  absl::Status CheckIndex(const BlockIndex& index) const;

  // Returns the ticket.
  absl::StatusOr<std::string> Lend(const std::shared_ptr<Lease>& lease);
  size_t CountLeases() const { return leases_.size(); }
  // Refuses later leases with `status`, and fails every call. Repeatable.
  void Close(const absl::Status& status);
  void WhenUnused(ProgressEngine::Closure then) { calls_.WhenEmpty(std::move(then)); }

  // For peers. After an error the call is still to be failed.
  const std::string& layout() const { return layout_; }
  absl::Status Move(ServedCall& call, const v1::MoveBlocks& move);
  absl::Status Claim(ServedCall& call, uint64_t lease_id);
  void Release(ServedCall& call, uint64_t lease_id);
  void OnDeparted(uint64_t member_id);

 private:
  absl::StatusOr<std::shared_ptr<Lease>> FindLease(uint64_t lease_id, uint64_t member_id);
  absl::StatusOr<Payload> Select(const v1::MoveBlocks& move, Lease* lease) const;
  std::vector<std::shared_ptr<Lease>> ListLeases() const;

  const uint64_t id_ = RandomId();
  const std::string name_;
  const std::vector<PagedTensor> layers_;
  const GpuEvents earlier_work_;
  const ExposeOptions options_;
  std::string layout_;

  absl::flat_hash_map<uint64_t, std::shared_ptr<Lease>> leases_;
  absl::flat_hash_map<uint64_t, LeaseEnd> ended_;
  std::deque<uint64_t> ended_in_order_;
  CallSet calls_;
  absl::Status closed_;
};

}  // namespace tensorferry
