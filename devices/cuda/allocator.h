#pragma once

#include <functional>
#include <vector>

#include "base/mutex.h"
#include "devices/cuda/cleanup.h"
#include "devices/cuda/context.h"
#include "devices/memory_pool.h"

namespace tensorferry {

// Allocates GPU memory or pinned host memory. A CudaGpu owns it, since it must live as long as the
// process.
class CudaAllocator : public Allocator {
 public:
  CudaAllocator(PrimaryContext& context, CudaCleanup& cleanup, Gpu::Place place)
      : context_(context), cleanup_(cleanup), place_(place) {}

  void* Allocate(size_t size) override;
  void Free(void* memory, size_t size) override;
  // Keeps host memory pinned and allocated while the result lives. Null if kernels could not use it
  // at its own address.
  MemoryOwner Pin(MemoryOwner memory, size_t size);

 protected:
  PrimaryContext& context_;
  CudaCleanup& cleanup_;

 private:
  void* TryAllocate(size_t size);

  const Gpu::Place place_;
};

// The allocator of memory that callers get, and may drop while kernels on any stream still use it.
// Only a free waits for all of them without spoiling a capture. So dropped blocks gather, and
// freeing one makes the rest safe to reuse.
class CudaResultAllocator : public CudaAllocator {
 public:
  CudaResultAllocator(PrimaryContext& context, CudaCleanup& cleanup)
      : CudaAllocator(context, cleanup, Gpu::Place::kOnGpu) {}

  void AfterUse(void* memory, size_t size, std::function<void()> reuse) override;
  bool AwaitUses() override;

 private:
  struct Dropped {
    void* memory;
    size_t size;
    std::function<void()> reuse;
  };

  void Recycle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::vector<Dropped> dropped_ ABSL_GUARDED_BY(mutex_);
  size_t dropped_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Takes one GPU's results from the program's allocator, and gives them back once the known streams
// have passed the point at which they were dropped. A CudaGpu owns it. Any thread may call it.
class CudaProgramAllocator {
 public:
  CudaProgramAllocator(int gpu, CudaCleanup& cleanup) : gpu_(gpu), cleanup_(cleanup) {}

  // Null if the program has no allocator.
  absl::StatusOr<MemoryOwner> Allocate(size_t size);

 private:
  absl::StatusOr<MemoryOwner> TryAllocate(ProgramAllocator allocate, size_t size);

  const int gpu_;
  CudaCleanup& cleanup_;
  Mutex mutex_;
  // With a stream of its own, no block that it gets is still in use by the program's queued work.
  CUstream stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace tensorferry
