#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>

#include "base/clock.h"
#include "base/mutex.h"
#include "dataplane/backends/ucx/rdma/port_context.h"
#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

// A range that is registered with each port when it is first needed there. Any thread may use it.
class PortRegions {
 public:
  PortRegions(MutableBytes range, Gpu* gpu) : range_(range), gpu_(gpu) {
    MemoryRegion::locked_bytes += range.size();
  }
  ~PortRegions() { MemoryRegion::locked_bytes -= range_.size(); }
  PortRegions(const PortRegions&) = delete;
  PortRegions& operator=(const PortRegions&) = delete;

  MutableBytes range() const { return range_; }
  Gpu* gpu() const { return gpu_; }
  // The result lives as long as this does. The range must still be mapped.
  absl::StatusOr<const PortMemory*> On(const PortContext& port);

 private:
  const MutableBytes range_;
  Gpu* const gpu_;
  Mutex mutex_;
  std::vector<std::shared_ptr<PortMemory>> registered_ ABSL_GUARDED_BY(mutex_);
};

// The memory that a worker's user has registered, which serves every transfer inside it until the
// user drops it. The RDMA back end, its connections and those registrations share it. Any thread
// may use it.
class UserRegions : public std::enable_shared_from_this<UserRegions> {
 public:
  // The user promises that the range stays mapped while the result lives. Host memory is registered
  // piece by piece, since transfers cannot register meanwhile.
  absl::StatusOr<MemoryRegistration> Add(MutableBytes range, Gpu* gpu,
                                         std::span<const std::shared_ptr<PortContext>> ports);
  // A transfer is about to register memory, and so Add should leave it room.
  void NoteTransfer() { transfer_at_.store(Now(), std::memory_order_relaxed); }
  // Null if there is none.
  std::shared_ptr<PortRegions> Find(const std::byte* host_address);
  std::shared_ptr<PortRegions> Find(const GpuAllocation& allocation);

 private:
  // A GPU allocation's id or 0, and where the region starts.
  using Regions =
      std::multimap<std::pair<uint64_t, const std::byte*>, std::shared_ptr<PortRegions>>;

  MemoryRegistration Keep(uint64_t allocation, std::vector<std::shared_ptr<PortRegions>> pieces);

  const ForkGuard fork_guard_;
  std::atomic<Instant> transfer_at_{};
  Mutex mutex_;
  Regions regions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
