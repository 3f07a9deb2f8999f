// Waits, copies and arithmetic on a worker's own devices. Each call blocks until it is done.
#pragma once

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "devices/device_manager.h"
#include "devices/gpu.h"
#include "tensor/elementwise.h"

namespace tensorferry {

// Polls the event. Returns false if the limit ran out first. Set no limit for the library's own
// work, whose buffers must outlive it.
absl::StatusOr<bool> AwaitGpu(const GpuEvent& event, const WaitLimit& wait_limit);

// Blocks until the work that was queued on the caller's GPU stream has finished.
absl::Status AwaitEarlierWork(const GpuEvents& events, const WaitLimit& wait_limit);

// Checks a caller's tensor, and waits for the work on `stream`. Returns its GPU.
absl::StatusOr<Gpu*> AwaitTensor(const DeviceManager& devices, const TensorView& tensor,
                                 void* stream, const std::stop_token& cancel);

// A null GPU is the host. The views have one dtype and shape, and do not overlap.
absl::Status CopyTensor(const TensorView& from, Gpu* from_gpu, const TensorView& to, Gpu* to_gpu);

absl::Status Compute(const Elementwise& job, Gpu* gpu);

}  // namespace tensorferry
