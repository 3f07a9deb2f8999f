#include "devices/cuda/context.h"

#include <array>

namespace tensorferry {

CudaScope::CudaScope(const absl::StatusOr<CUcontext>& context)
    : status_(context.ok() ? FERRY_CUDA(cuCtxPushCurrent, *context) : context.status()) {
  if (status_.ok()) Cuda().cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

CudaScope::~CudaScope() {
  if (!status_.ok()) return;
  Cuda().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  CUcontext ours = nullptr;
  Cuda().cuCtxPopCurrent(&ours);
}

absl::StatusOr<CUcontext> PrimaryContext::get() {
  if (CUcontext known = context_) return known;
  const MutexLock lock(mutex_);
  CUcontext context = context_;
  if (context == nullptr) {
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuDevicePrimaryCtxRetain, &context, device_));
  }
  return context_ = context;
}

absl::StatusOr<std::shared_ptr<GpuEvent>> CudaEvent::OnStream(CUcontext context, CUstream stream,
                                                              MemoryOwner held) {
  auto event = std::make_shared<CudaEvent>(context);
  event->held_ = std::move(held);
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuEventCreate, &event->event_, CU_EVENT_DISABLE_TIMING));
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuEventRecord, event->event_, stream));
  return event;
}

absl::StatusOr<std::shared_ptr<GpuEvent>> CudaEvent::OnAllStreams(CUcontext context) {
  if (Cuda().record_context_event == nullptr) return OnStream(context, CU_STREAM_LEGACY);
  auto event = std::make_shared<CudaEvent>(context);
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuEventCreate, &event->event_, CU_EVENT_DISABLE_TIMING));
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(record_context_event, context, event->event_));
  return event;
}

CudaEvent::~CudaEvent() {
  if (event_ == nullptr || fork_guard_.forked()) return;
  const CudaScope scope(context_);
  Cuda().cuEventDestroy(event_);
}

std::optional<absl::Status> CudaEvent::Poll() {
  const CudaScope scope(context_);
  const CUresult result = Cuda().cuEventQuery(event_);
  if (result == CUDA_ERROR_NOT_READY) return std::nullopt;
  return CudaStatus("work on the GPU", result);
}

absl::StatusOr<CUfunction> LoadKernel(const char* ptx, const char* name) {
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuModuleLoadData, &module, ptx));
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuModuleGetFunction, &kernel, module, name));
  return kernel;
}

std::optional<GpuAllocation> CudaAllocationAt(const void* address) {
  unsigned type = 0;
  unsigned managed = 0;
  CUcontext context = nullptr;
  CUdeviceptr start = 0;
  size_t size = 0;
  GpuAllocation allocation;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_CONTEXT,     CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                      CU_POINTER_ATTRIBUTE_RANGE_SIZE,  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_BUFFER_ID};
  std::array<void*, names.size()> values = {&type,         &managed, static_cast<void*>(&context),
                                            &start,        &size,    &allocation.gpu,
                                            &allocation.id};
  if (Cuda().cuPointerGetAttributes(names.size(), names.data(), values.data(),
                                    DevicePointer(address)) != CUDA_SUCCESS ||
      type != CU_MEMORYTYPE_DEVICE) {
    return std::nullopt;
  }
  allocation.range = {HostPointer(start), size};
  allocation.context = context;
  allocation.managed = managed != 0;
  // Stream-ordered and virtual memory belongs to no context.
  allocation.shareable = !allocation.managed && context != nullptr;
  return allocation;
}

}  // namespace tensorferry
