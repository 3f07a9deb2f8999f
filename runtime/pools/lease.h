#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "devices/gpu.h"
#include "runtime/calls/served_call.h"
#include "runtime/rendezvous/completion.h"
#include "tensor/block_index.h"
#include "tensorferry/pool.h"

namespace tensorferry {

// The error for a peer that uses a lease after it has ended.
absl::Status LeaseEnded(LeaseEnd how);
// And for one that has released it, while others have not.
absl::Status LeaseReleasedByCaller();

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
  void AddHolder(uint64_t member_id) REQUIRES_ENGINE { holders_.insert(member_id); }
  void Use(ServedCall& call) REQUIRES_ENGINE;
  void Claim(uint64_t member_id) REQUIRES_ENGINE;
  void Release(uint64_t member_id) REQUIRES_ENGINE;
  void OnDeparted(uint64_t member_id) REQUIRES_ENGINE;

  // For the owner.
  void Revoke() REQUIRES_ENGINE { Abort(LeaseEnd::kRevoked); }
  void Expire() REQUIRES_ENGINE { Abort(LeaseEnd::kExpired); }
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

}  // namespace tensorferry
