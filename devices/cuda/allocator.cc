#include "devices/cuda/allocator.h"

#include "base/clock.h"
#include "devices/cuda/deferred_cleanup.h"

namespace tensorferry {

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
  FreePending();
  return TryAllocate(size);
}

void CudaAllocator::Free(void* memory, size_t /*size*/) {
  const MutexLock lock(mutex_);
  pending_frees_.push_back(memory);
  if (pending_frees_.size() == 1) DeferCleanup([this] { return FreePending(), true; });
}

void CudaAllocator::FreePending() {
  const MutexLock one_at_a_time(free_mutex_);
  std::vector<void*> pending;
  {
    const MutexLock lock(mutex_);
    pending.swap(pending_frees_);
  }
  const CudaScope scope(context_.get());
  for (void* memory : pending) {
    place_ == Gpu::Place::kOnGpu ? Cuda().cuMemFree(DevicePointer(memory))
                                 : Cuda().cuMemFreeHost(memory);
  }
}

void* CudaResultAllocator::Allocate(size_t size) {
  if (void* memory = TryAllocate(size)) return memory;
  // The room may be in a result that was dropped a moment ago.
  const WaitLimit wait_limit{Now() + std::chrono::milliseconds(50)};
  while (!Collect() && wait_limit.Pause(std::chrono::microseconds(100))) {
  }
  return CudaAllocator::Allocate(size);
}

std::shared_ptr<GpuEvent> CudaResultAllocator::RecordOnAllStreams() {
  const absl::StatusOr<CUcontext> context = context_.get();
  const CudaScope scope(context);
  return scope.status().ok() ? CudaEvent::OnAllStreams(*context).value_or(nullptr) : nullptr;
}

void CudaResultAllocator::AfterUse(std::function<void()> release) {
  const MutexLock lock(dropped_mutex_);
  dropped_.push_back({RecordOnAllStreams(), std::move(release)});
  if (std::exchange(cleanup_scheduled_, true)) return;
  DeferCleanup([this] {
    Collect();
    const MutexLock cleanup_lock(dropped_mutex_);
    cleanup_scheduled_ = !dropped_.empty();
    return dropped_.empty();
  });
}

bool CudaResultAllocator::Collect() {
  const MutexLock lock(dropped_mutex_);
  for (; !dropped_.empty(); dropped_.pop_front()) {
    Dropped& oldest = dropped_.front();
    if (oldest.unused == nullptr) oldest.unused = RecordOnAllStreams();
    if (oldest.unused == nullptr || !oldest.unused->Poll()) break;
    oldest.release();
  }
  return dropped_.empty();
}

}  // namespace tensorferry
