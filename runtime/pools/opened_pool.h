#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "runtime/calls/peer_call.h"
#include "runtime/pools/paged_tensor.h"
#include "runtime/pools/ticket.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// A checked read or write of blocks, ready to become a call.
struct BlockPlan {
  // Lets the owner release the lease after the read, which saves a round trip.
  void AllowRelease();

  bool write = false;
  Ticket ticket;
  std::string request;
  Payload local;
  std::vector<std::pair<MutableBytes, Gpu*>> extents;
};

// A peer's view of another worker's pool, from which it builds its calls. RemotePool and
// LeaseRenewer share it. Once opened it never changes, so any thread may use it.
class OpenedPool {
 public:
  static absl::StatusOr<OpenedPool> From(std::string name, std::string owner, const PeerCall& open);

  uint64_t id() const { return id_; }
  const std::string& owner() const { return owner_; }
  const std::vector<RemotePool::Layer>& layers() const { return layers_; }
  int block_dim() const { return block_dim_; }

  absl::StatusOr<BlockPlan> Plan(const Blocks& blocks, const TensorGroup& local, bool write,
                                 Locator& locator) const;
  // Such as `read the pool "kv" of`.
  std::string Describe(const char* action) const;
  // Takes the plan's request and tensors.
  std::shared_ptr<PeerCall> MakeMove(std::shared_ptr<ProgressEngine> engine, BlockPlan plan) const;
  // To go ahead of a write: it ends once there is a lease under the ticket.
  std::shared_ptr<PeerCall> MakeWait(std::shared_ptr<ProgressEngine> engine,
                                     const Ticket& ticket) const;
  std::shared_ptr<PeerCall> MakeClaim(std::shared_ptr<ProgressEngine> engine,
                                      const Ticket& ticket) const;
  std::shared_ptr<PeerCall> MakeRelease(std::shared_ptr<ProgressEngine> engine,
                                        const Ticket& ticket) const;

 private:
  // Checks `local` against the pool's layer of that name, and returns that layer's index.
  absl::StatusOr<uint32_t> Fit(const PagedTensor& local, const Blocks& blocks) const;

  std::string name_;
  std::string owner_;
  uint64_t id_ = 0;
  bool in_this_process_ = false;
  int block_dim_ = 0;
  std::vector<RemotePool::Layer> layers_;
  absl::flat_hash_map<std::string, uint32_t> places_;
};

}  // namespace tensorferry
