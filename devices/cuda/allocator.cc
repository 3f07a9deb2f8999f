#include "devices/cuda/allocator.h"

#include <algorithm>

#include "base/clock.h"
#include "devices/blocking_ops.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxDroppedBytes = 256 << 20;
constexpr size_t kMaxDroppedBlocks = 1024;

// The room on a full GPU may be in memory that was dropped a moment ago. The wait has a limit,
// because the GPU's work may be waiting for the transfer that needs the room.
void AwaitCleanup(CudaCleanup& cleanup) {
  AwaitGpu(*cleanup.Flush(), {Now() + std::chrono::seconds(1)}).IgnoreError();
}

}  // namespace

void* CudaAllocator::TryAllocate(size_t size) {
  const CudaScope scope(context_.get());
  if (!scope.status().ok()) return nullptr;
  if (place_ == Gpu::Place::kOnGpu) {
    CUdeviceptr memory = 0;
    return Cuda().cuMemAlloc(&memory, size) == CUDA_SUCCESS ? HostPointer(memory) : nullptr;
  }
  void* memory = nullptr;
  const CUresult result = Cuda().cuMemHostAlloc(&memory, size, CU_MEMHOSTALLOC_PORTABLE);
  return result == CUDA_SUCCESS ? memory : nullptr;
}

void* CudaAllocator::Allocate(size_t size) {
  if (void* memory = TryAllocate(size)) return memory;
  AwaitCleanup(cleanup_);
  return TryAllocate(size);
}

void CudaAllocator::Free(void* memory, size_t /*size*/) {
  cleanup_.Free([memory, on_gpu = place_ == Gpu::Place::kOnGpu] {
    on_gpu ? Cuda().cuMemFree(DevicePointer(memory)) : Cuda().cuMemFreeHost(memory);
  });
}

MemoryOwner CudaAllocator::Pin(MemoryOwner memory, size_t size) {
  void* const start = memory.get();
  const CudaScope scope(context_.get());
  constexpr unsigned kFlags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  if (!scope.status().ok() || Cuda().cuMemHostRegister(start, size, kFlags) != CUDA_SUCCESS)
    return nullptr;
  MemoryOwner pinned(start, [this, memory = std::move(memory), guard = ForkGuard()](void*) {
    if (!guard.forked()) cleanup_.Free([memory] { Cuda().cuMemHostUnregister(memory.get()); });
  });
  CUdeviceptr on_gpu = 0;
  Cuda().cuMemHostGetDevicePointer(&on_gpu, start, 0);
  return on_gpu == DevicePointer(start) ? pinned : nullptr;
}

void CudaResultAllocator::AfterUse(void* memory, size_t size, std::function<void()> reuse) {
  const MutexLock lock(mutex_);
  dropped_.push_back({memory, size, std::move(reuse)});
  dropped_bytes_ += size;
  if (dropped_bytes_ >= kMaxDroppedBytes || dropped_.size() >= kMaxDroppedBlocks) Recycle();
}

bool CudaResultAllocator::AwaitUses() {
  MutexLock lock(mutex_);
  if (dropped_.empty()) return false;
  Recycle();
  lock.Unlock();
  AwaitCleanup(cleanup_);
  return true;
}

void CudaResultAllocator::Recycle() {
  dropped_bytes_ = 0;
  cleanup_.Free([dropped = std::exchange(dropped_, {})] {
    const Dropped& smallest = *std::ranges::min_element(dropped, {}, &Dropped::size);
    if (Cuda().cuMemFree(DevicePointer(smallest.memory)) != CUDA_SUCCESS) return;
    for (const Dropped& each : dropped) {
      if (&each != &smallest) each.reuse();
    }
  });
}

absl::StatusOr<MemoryOwner> CudaProgramAllocator::Allocate(size_t size) {
  const ProgramAllocator allocate = program_allocator;
  if (allocate == nullptr) return nullptr;
  absl::StatusOr<MemoryOwner> memory = TryAllocate(allocate, size);
  if (!memory.ok()) {
    AwaitCleanup(cleanup_);
    memory = TryAllocate(allocate, size);
  }
  if (!memory.ok() || *memory == nullptr) return memory;
  void* address = memory->get();
  return MemoryOwner(address,
                     [this, held = *std::move(memory), guard = ForkGuard()](void*) mutable {
                       if (!guard.forked())
                         cleanup_.Release([held = std::move(held)]() mutable { held.reset(); });
                     });
}

absl::StatusOr<MemoryOwner> CudaProgramAllocator::TryAllocate(ProgramAllocator allocate,
                                                              size_t size) {
  const CudaScope scope(PrimaryContextOf(gpu_).get());
  FERRY_RETURN_IF_ERROR(scope.status());
  const MutexLock lock(mutex_);
  if (stream_ == nullptr) {
    FERRY_RETURN_IF_ERROR(
        FERRY_CUDA(cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, /*priority=*/0));
  }
  FERRY_ASSIGN_OR_RETURN(MemoryOwner memory, allocate(gpu_, stream_, size));
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuStreamSynchronize, stream_));  // It may be stream-ordered.
  return memory;
}

}  // namespace tensorferry
