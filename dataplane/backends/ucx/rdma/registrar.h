#pragma once

#include <map>
#include <memory>
#include <mutex>

#include <ucp/api/ucp.h>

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
// memory being unmapped, makes doing so again cheap.
class UcxRegistrar : public MemoryRegistrar {
 public:
  // `any_gpu` is set if the context has CUDA support.
  UcxRegistrar(std::shared_ptr<UcxContext> context, size_t largest_pin, bool limited, Gpu* any_gpu)
      : context_(std::move(context)),
        largest_pin_(largest_pin),
        limited_(limited),
        any_gpu_(any_gpu) {}

  absl::StatusOr<std::shared_ptr<MemoryRegion>> Pin(MutableBytes wanted) override;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> PinOnGpu(Gpu& gpu, const GpuAllocation& allocation,
                                                         MutableBytes wanted) override;
  size_t largest_pin() const override { return largest_pin_; }
  bool limited() const override { return limited_; }

  // The user promises that the range stays mapped while the result lives.
  absl::StatusOr<std::shared_ptr<void>> Register(MutableBytes range, Gpu* gpu);

 private:
  // Transfers may hold a pinned range after its user has dropped it, so that alone promises
  // nothing.
  using Promise = std::shared_ptr<MemoryRegion>;

  std::shared_ptr<MemoryRegion> FindRegistered(MutableBytes wanted);
  absl::StatusOr<std::shared_ptr<MemoryRegion>> Map(MutableBytes range, Gpu* gpu) const;

  const std::shared_ptr<UcxContext> context_;
  const size_t largest_pin_;
  const bool limited_;
  Gpu* const any_gpu_;
  std::mutex mutex_;
  std::multimap<const std::byte*, std::weak_ptr<Promise>> registered_;
};

// By every registrar of this process, without what only UCX's cache holds.
uint64_t CountPinnedBytes();

// Whether UCX's hooks see memory being unmapped in this process.
bool UcxSeesUnmapping();

}  // namespace tensorferry
