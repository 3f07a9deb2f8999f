#pragma once

#include "base/mutex.h"
#include "devices/cuda/context.h"

namespace tensorferry {

// Queues sums and casts on a stream of its own, so that no transfer waits behind them. A CudaGpu
// owns it, and any thread may call it.
class CudaElementwiseLauncher {
 public:
  explicit CudaElementwiseLauncher(PrimaryContext& context) : context_(context) {}

  absl::StatusOr<std::shared_ptr<GpuEvent>> Compute(const Elementwise& job);
  // The same on another stream, whose context is current.
  absl::Status ComputeOn(CUstream stream, const Elementwise& job);

 private:
  absl::Status Launch(CUstream stream, Elementwise job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  PrimaryContext& context_;
  Mutex mutex_;
  CUstream stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
  CUfunction kernel_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace tensorferry
