#pragma once

#include <map>
#include <memory>
#include <span>
#include <utility>

#include "base/mutex.h"
#include "devices/cuda/cleanup.h"
#include "devices/cuda/context.h"

namespace tensorferry {

// Maps other GPUs' and other processes' allocations for one GPU, and exports that GPU's. A CudaGpu
// owns it, since it must live as long as the process. Any thread may call it.
class CudaIpc {
 public:
  CudaIpc(int gpu, CudaCleanup& cleanup)
      : gpu_(gpu), context_(PrimaryContextOf(gpu)), cleanup_(cleanup) {}

  absl::StatusOr<GpuExport> Export(const GpuAllocation& allocation);
  absl::StatusOr<std::vector<GpuImport>> Import(std::span<const GpuExport> exports);

 private:
  using Name = std::pair<uint64_t, uint64_t>;  // A process, and an id or an address there.
  class Reservation;

  absl::StatusOr<GpuImport> ImportOne(const GpuExport& exported)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<GpuImport> Open(const GpuExport& exported);
  absl::StatusOr<GpuImport> Map(const GpuExport& exported) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // An owner that runs `unmap` on the cleanup thread.
  MemoryOwner UnmapLater(CUdeviceptr start, std::function<void()> unmap);

  const int gpu_;
  PrimaryContext& context_;
  CudaCleanup& cleanup_;
  Mutex mutex_;
  std::map<Name, std::weak_ptr<void>> opened_ ABSL_GUARDED_BY(mutex_);
  std::map<Name, std::weak_ptr<Reservation>> reservations_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
