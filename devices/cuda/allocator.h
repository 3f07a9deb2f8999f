#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "devices/allocator.h"
#include "devices/cuda/context.h"

namespace tensorferry {

// GPU memory or pinned host memory. It must live as long as the process.
class CudaAllocator : public Allocator {
 public:
  CudaAllocator(PrimaryContext& context, Gpu::Place place) : context_(context), place_(place) {}

  void* Allocate(size_t size) override;
  void Free(void* memory, size_t size) override;

 protected:
  void* TryAllocate(size_t size);

  PrimaryContext& context_;

 private:
  void FreeDoomed();

  const Gpu::Place place_;
  std::mutex freeing_;
  std::mutex mutex_;
  std::vector<void*> doomed_;
};

// For memory that callers get, and may drop while their kernels still use it.
class CudaResultAllocator : public CudaAllocator {
 public:
  explicit CudaResultAllocator(PrimaryContext& context)
      : CudaAllocator(context, Gpu::Place::kOnGpu) {}

  void* Allocate(size_t size) override;
  void AfterUse(std::function<void()> release) override;
  bool Collect() override;

 private:
  struct Dropped {
    std::shared_ptr<GpuEvent> unused;
    std::function<void()> release;
  };

  // Null while that cannot be done, as during the capture of a graph.
  std::shared_ptr<GpuEvent> MarkAllWork();

  std::mutex dropped_mutex_;
  std::deque<Dropped> dropped_;
  bool janitor_collects_ = false;
};

}  // namespace tensorferry
