#pragma once

#include "base/status.h"
#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

// Makes GPU memory readable by the other processes of this host.
class IpcPinner : public MemoryRegistrar {
 public:
  absl::StatusOr<std::shared_ptr<MemoryRegion>> Pin(MutableBytes /*wanted*/) override {
    return absl::UnimplementedError("CUDA IPC is for GPU memory");
  }

  absl::StatusOr<std::shared_ptr<MemoryRegion>> PinOnGpu(Gpu& gpu, const GpuAllocation& allocation,
                                                         MutableBytes /*wanted*/) override {
    auto pinned = std::make_shared<MemoryRegion>();
    pinned->range = allocation.range;
    FERRY_ASSIGN_OR_RETURN(pinned->key, gpu.Export(allocation));
    return pinned;
  }

  size_t largest_pin() const override { return SIZE_MAX; }
};

}  // namespace tensorferry
