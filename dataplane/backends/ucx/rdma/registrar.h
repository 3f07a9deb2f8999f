#pragma once

#include <map>
#include <memory>

#include <ucp/api/ucp.h>

#include "base/mutex.h"
#include "base/system.h"
#include "dataplane/backends/ucx/context.h"
#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

struct UcxMemoryRegion : MemoryRegion {
  ~UcxMemoryRegion() override;
  ucs_memory_type_t memory_type() const {
    return gpu != nullptr ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  }

  std::shared_ptr<UcxContext> context;
  ucp_mem_h handle = nullptr;
  ForkGuard fork_guard;
};

// Registers memory with one context. A range that a user registered serves every transfer inside it
// until the user drops it. Any other is registered for one transfer; UCX's cache, where it can see
// memory being unmapped, makes doing so again cheap. The RDMA back end and its connections share
// it. Any thread may call it.
class UcxRegistrar : public MemoryRegistrar {
 public:
  // `any_gpu` is set if the context has CUDA support.
  UcxRegistrar(std::shared_ptr<UcxContext> context, size_t max_region_size, bool limited,
               Gpu* any_gpu)
      : context_(std::move(context)),
        max_region_size_(max_region_size),
        limited_(limited),
        any_gpu_(any_gpu) {}

  absl::StatusOr<std::shared_ptr<MemoryRegion>> Register(MutableBytes wanted) override;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterOnGpu(Gpu& gpu,
                                                              const GpuAllocation& allocation,
                                                              MutableBytes wanted) override;
  size_t max_region_size() const override { return max_region_size_; }
  bool limited() const override { return limited_; }

  // The user promises that the range stays mapped while the result lives.
  absl::StatusOr<MemoryRegistration> Preregister(MutableBytes range, Gpu* gpu);

 private:
  // Lives only as long as the user's registration. The region itself does not show that its range
  // is still mapped, because transfers may hold it for longer.
  using UserRegion = std::shared_ptr<MemoryRegion>;

  std::shared_ptr<MemoryRegion> FindRegistered(MutableBytes wanted);
  absl::StatusOr<std::shared_ptr<MemoryRegion>> Map(MutableBytes range, Gpu* gpu) const;

  const std::shared_ptr<UcxContext> context_;
  const size_t max_region_size_;
  const bool limited_;
  Gpu* const any_gpu_;
  Mutex mutex_;
  std::multimap<const std::byte*, std::weak_ptr<UserRegion>> registered_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
