#include "dataplane/backends/ucx/rdma/user_regions.h"

#include <thread>

#include "base/status.h"
#include "dataplane/transfer/payload_regions.h"

namespace tensorferry {

absl::StatusOr<const PortMemory*> PortRegions::On(const PortContext& port) {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find(registered_, port.context(), &PortMemory::context);
  if (found != registered_.end()) return found->get();
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<PortMemory> memory, port.Register(range_, gpu_));
  return registered_.emplace_back(std::move(memory)).get();
}

absl::StatusOr<MemoryRegistration> UserRegions::Add(
    MutableBytes range, Gpu* gpu, std::span<const std::shared_ptr<PortContext>> ports) {
  uint64_t allocation_id = 0;
  if (gpu != nullptr) {
    const absl::StatusOr<GpuAllocation> allocation = ShareableAt(*gpu, range.data());
    if (!allocation.ok()) return MemoryRegistration();  // It is not read in place.
    ForgetEarlierAllocations(*allocation);
    allocation_id = allocation->id;
    range = allocation->range;  // As transfers ask for it.
  }
  std::vector<std::shared_ptr<PortRegions>> pieces;
  const Instant lately = Now() - std::chrono::seconds(1);
  while (!range.empty()) {
    const MutableBytes piece = gpu != nullptr ? range : CellOf(range, range.data(), kMaxRegionSize);
    const Instant start = Now();
    pieces.push_back(std::make_shared<PortRegions>(piece, gpu));
    for (const auto& port : ports) FERRY_RETURN_IF_ERROR(pieces.back()->On(*port).status());
    range = range.subspan(piece.size());
    // UCX's lock is not fair, so this thread would take it again before any transfer could. One
    // that waits for the lock gives no sign, so an earlier one counts to the end.
    if (!range.empty() && transfer_at_.load(std::memory_order_relaxed) > lately)
      std::this_thread::sleep_for(Now() - start);
  }
  return Keep(allocation_id, std::move(pieces));
}

// A transfer may hold a piece for longer, but nothing finds it once its range may be unmapped.
MemoryRegistration UserRegions::Keep(uint64_t allocation,
                                     std::vector<std::shared_ptr<PortRegions>> pieces) {
  std::vector<Regions::iterator> entries;
  entries.reserve(pieces.size());
  const MutexLock lock(mutex_);
  for (const auto& piece : pieces)
    entries.push_back(regions_.insert({{allocation, piece->range().data()}, piece}));
  // The guard has a share of the pieces, so that they are not deregistered under the mutex.
  return MemoryRegistration([self = shared_from_this(), entries, pieces = std::move(pieces)] {
    if (self->fork_guard_.forked()) return;
    const MutexLock erasing(self->mutex_);
    for (const auto entry : entries) self->regions_.erase(entry);
  });
}

std::shared_ptr<PortRegions> UserRegions::Find(const std::byte* host_address) {
  const MutexLock lock(mutex_);
  for (auto below = std::make_reverse_iterator(regions_.upper_bound({0, host_address}));
       below != regions_.rend(); ++below) {
    const MutableBytes range = below->second->range();
    const size_t offset = host_address - range.data();
    if (offset < range.size()) return below->second;
    if (offset >= kMaxRegionSize) break;
  }
  return nullptr;
}

std::shared_ptr<PortRegions> UserRegions::Find(const GpuAllocation& allocation) {
  const MutexLock lock(mutex_);
  const auto found = regions_.find({allocation.id, allocation.range.data()});
  return found == regions_.end() ? nullptr : found->second;
}

}  // namespace tensorferry
