#pragma once

#include <mutex>

#include "devices/cuda/context.h"

namespace tensorferry {

// Queues sums and casts on a stream of its own, behind which no transfer waits.
class CudaCalculator {
 public:
  explicit CudaCalculator(PrimaryContext& context) : context_(context) {}

  absl::StatusOr<std::shared_ptr<GpuEvent>> Compute(const Elementwise& job);
  // The same on another stream, whose context is current.
  absl::Status ComputeOn(CUstream stream, const Elementwise& job);

 private:
  absl::Status Launch(CUstream stream, Elementwise job);

  PrimaryContext& context_;
  std::mutex mutex_;
  CUstream stream_ = nullptr;
  CUfunction kernel_ = nullptr;
};

}  // namespace tensorferry
