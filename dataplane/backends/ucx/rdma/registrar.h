#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"

#include "dataplane/backends/ucx/rdma/user_regions.h"
#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

// A range that is registered with each port that one link uses for its place. Its key is that
// place, and then each port's index and key.
struct RailRegion : MemoryRegion {
  uint32_t place = 0;
  absl::InlinedVector<const PortMemory*, 4> by_port;  // Null for the others.
  std::shared_ptr<PortRegions> owner;
};

// Registers memory for one RDMA connection, which owns it. What a user has not registered is
// registered for one transfer; UCX's cache, where there is one, makes doing so again cheap.
class RailRegistrar : public MemoryRegistrar {
 public:
  // By their indices in the worker's offer.
  using Ports = std::map<uint16_t, std::shared_ptr<PortContext>>;

  struct Setup {
    std::shared_ptr<UserRegions> user_regions;
    std::vector<const Gpu*> gpus;  // Of places 1 and up.
    // For a GPU that has no place, and so takes the ports of host memory.
    std::function<void(const Gpu&)> on_other_gpu;
    std::optional<uint64_t> locked_memory_limit;
  };

  explicit RailRegistrar(Setup setup) : setup_(std::move(setup)) {}

  // Before any other call.
  void SetPorts(std::vector<Ports> by_place);
  bool met_other_gpu() const { return met_other_gpu_; }

  std::shared_ptr<MemoryRegion> FindRegistered(const std::byte* address) override;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> Register(MutableBytes wanted) override;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterOnGpu(Gpu& gpu,
                                                              const GpuAllocation& allocation,
                                                              MutableBytes wanted) override;
  size_t max_region_size() const override { return max_region_size_; }
  bool caches() const override { return caches_; }
  bool limited() const override { return IsTight(setup_.locked_memory_limit); }

 private:
  uint32_t PlaceOf(const Gpu* gpu);
  absl::StatusOr<std::shared_ptr<MemoryRegion>> OnPorts(std::shared_ptr<PortRegions> memory);

  const Setup setup_;
  std::vector<Ports> ports_;  // By place.
  size_t max_region_size_ = 0;
  bool caches_ = true;
  bool met_other_gpu_ = false;
};

}  // namespace tensorferry
