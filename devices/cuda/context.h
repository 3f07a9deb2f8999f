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

// A GpuEvent that owns a CUevent.
class CudaEvent : public GpuEvent {
 public:
  // These need `context` to be current. `held` lives as long as the event.
  static absl::StatusOr<std::shared_ptr<GpuEvent>> OnStream(CUcontext context, CUstream stream,
                                                            MemoryOwner held = nullptr);
  // Before CUDA 12.5, this covers only the streams that the default stream waits for.
  static absl::StatusOr<std::shared_ptr<GpuEvent>> OnAllStreams(CUcontext context);

  explicit CudaEvent(CUcontext context) : context_(context) {}
  ~CudaEvent() override;
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  std::optional<absl::Status> Poll() override;

 private:
  CUcontext context_;
  CUevent event_ = nullptr;
  MemoryOwner held_;
  const ForkGuard fork_guard_;
};

inline absl::Status QueueMemcpy(std::byte* to, const std::byte* from, size_t size,
                                CUstream stream) {
  return FERRY_CUDA(cuMemcpyAsync, DevicePointer(to), DevicePointer(from), size, stream);
}

// Loads a kernel into the current context. It is never unloaded.
absl::StatusOr<CUfunction> LoadKernel(const char* ptx, const char* name);

std::optional<GpuAllocation> CudaAllocationAt(const void* address);

}  // namespace tensorferry
