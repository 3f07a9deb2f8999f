#pragma once

#include <atomic>
#include <memory>

#include "base/mutex.h"
#include "devices/cuda/driver.h"
#include "devices/gpu.h"

namespace tensorferry {

// Makes a context current, and afterwards leaves the thread as it found it.
class CudaScope {
 public:
  explicit CudaScope(const absl::StatusOr<CUcontext>& context);
  ~CudaScope();
  CudaScope(const CudaScope&) = delete;
  CudaScope& operator=(const CudaScope&) = delete;

  const absl::Status& status() const { return status_; }

 private:
  const absl::Status status_;
  // In any other mode, our calls would spoil a graph that another thread is capturing.
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// A device's primary context, which PyTorch and the CUDA runtime use too. It takes hundreds of MiB,
// so it is retained only on first use, and then never released. Any thread may call it.
class PrimaryContext {
 public:
  explicit PrimaryContext(CUdevice device) : device_(device) {}

  CUdevice device() const { return device_; }
  absl::StatusOr<CUcontext> get();

 private:
  const CUdevice device_;
  Mutex mutex_;
  std::atomic<CUcontext> context_ = nullptr;
};

// Owns a CUevent, once it has been recorded.
class CudaEvent {
 public:
  // The stream's context must be current.
  absl::Status Record(CUstream stream);
  // Returns nullopt until the work before it has ended. One that was not recorded has passed.
  std::optional<absl::Status> Query() const;
  CUevent get() const { return event_.get(); }

 private:
  struct Destroy {
    void operator()(CUevent event) const;
    CUcontext context;
  };

  std::unique_ptr<CUevent_st, Destroy> event_;
};

inline absl::Status QueueMemcpy(const std::byte* to, const std::byte* from, size_t size,
                                CUstream stream) {
  return FERRY_CUDA(cuMemcpyAsync, DevicePointer(to), DevicePointer(from), size, stream);
}

// The context of a GPU that DiscoverGpus has found.
PrimaryContext& PrimaryContextOf(int gpu);

std::optional<GpuAllocation> CudaAllocationAt(const void* address);

// Lets the GPU of `context`, which is current, reach the plain allocations of another.
absl::Status EnablePeerAccess(PrimaryContext& context, int other_gpu);

}  // namespace tensorferry
