#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "base/mutex.h"
#include "devices/cuda/context.h"
#include "devices/memory_pool.h"

namespace tensorferry {

// Allocates GPU memory or pinned host memory, and frees it on the cleanup thread. A CudaGpu owns
// it, since it must live as long as the process.
class CudaAllocator : public Allocator {
 public:
  CudaAllocator(PrimaryContext& context, Gpu::Place place) : context_(context), place_(place) {}

  void* Allocate(size_t size) override;
  void Free(void* memory, size_t size) override;

 protected:
  void* TryAllocate(size_t size);

  PrimaryContext& context_;

 private:
  void FreePending();

  const Gpu::Place place_;
  Mutex free_mutex_;  // Makes FreePending wait for frees that another thread has begun.
  Mutex mutex_;
  std::vector<void*> pending_frees_ ABSL_GUARDED_BY(mutex_);
};

// The allocator of memory that callers get, and may drop while their kernels still use it. On a
// full GPU, Allocate waits up to 50 ms for such memory.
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

  // Returns null while no event can be recorded, as during the capture of a CUDA graph.
  std::shared_ptr<GpuEvent> RecordOnAllStreams();

  Mutex dropped_mutex_;
  std::deque<Dropped> dropped_ ABSL_GUARDED_BY(dropped_mutex_);
  bool cleanup_scheduled_ ABSL_GUARDED_BY(dropped_mutex_) = false;
};

}  // namespace tensorferry
