#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "devices/gpu.h"
#include "runtime/calls/served_call.h"
#include "runtime/rendezvous/completion.h"
#include "tensor/block_index.h"
#include "tensorferry/pool.h"

namespace tensorferry {

// Why a peer cannot use a lease that ended in that way.
absl::Status LeaseEnded(LeaseEnd how);

// The owner's record of lent blocks. It ends, and is returned once no call uses them any more.
// Used under the engine's lock.
class Lease : public std::enable_shared_from_this<Lease> {
 public:
  Lease(ProgressEngine& engine, std::shared_ptr<const BlockIndex> index, GpuEvents earlier_work,
        const LeaseOptions& options);
  // `on_end` is called once, and refuses later uses.
  void Begin(std::function<void(LeaseEnd)> on_end);

  const std::shared_ptr<const BlockIndex>& index() const { return index_; }
  const GpuEvents& earlier_work() const { return earlier_work_; }
  Nanos ttl() const { return ttl_; }

  // For peers.
  absl::Status CheckUsableBy(uint64_t member_id);
  absl::Status CheckCovers(const BlockIndex& index);
  void Use(ServedCall& call);
  void Claim(uint64_t member_id);
  void Release(uint64_t member_id);
  void OnDeparted(uint64_t member_id);

  // For the owner.
  void Revoke() { Abort(LeaseEnd::kRevoked); }
  void Watch(const std::shared_ptr<Signal<LeaseEnd>>& watcher);

 private:
  void OnTimer();
  // Ends it and fails its calls.
  void Abort(LeaseEnd how);
  void End(LeaseEnd how);

  const std::shared_ptr<const BlockIndex> index_;
  const GpuEvents earlier_work_;
  const Nanos ttl_;
  const size_t readers_;
  std::vector<int64_t> sorted_;  // Once a part is asked for.
  std::function<void(LeaseEnd)> on_end_;

  Instant expiry_;
  bool claimed_ = false;
  bool extended_ = false;
  ProgressEngine::Timer timer_;
  std::set<uint64_t> holders_;   // Who have claimed or used it.
  std::set<uint64_t> finished_;  // Who have released it, or departed with it.
  bool reader_died_ = false;
  CallSet calls_;

  std::optional<LeaseEnd> end_;
  bool returned_ = false;
  std::vector<std::shared_ptr<Signal<LeaseEnd>>> watchers_;
};

}  // namespace tensorferry
