#include "devices/cuda/context.h"

#include <array>
#include <deque>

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

absl::Status CudaEvent::Record(CUstream stream) {
  CUcontext context = nullptr;
  CUevent event = nullptr;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuCtxGetCurrent, &context));
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
  event_ = {event, Destroy{context}};
  return FERRY_CUDA(cuEventRecord, event, stream);
}

void CudaEvent::Destroy::operator()(CUevent event) const {
  const CudaScope scope(context);
  Cuda().cuEventDestroy(event);
}

std::optional<absl::Status> CudaEvent::Query() const {
  if (event_ == nullptr) return absl::OkStatus();
  const CudaScope scope(event_.get_deleter().context);
  const CUresult result = Cuda().cuEventQuery(event_.get());
  if (result == CUDA_ERROR_NOT_READY) return std::nullopt;
  return CudaStatus("work on the GPU", result);
}

PrimaryContext& PrimaryContextOf(int gpu) {
  static auto* const contexts = [] {
    auto* all = new std::deque<PrimaryContext>;
    for (CUdevice device = 0;
         Cuda().cuDeviceGet(&device, static_cast<int>(all->size())) == CUDA_SUCCESS;) {
      all->emplace_back(device);
    }
    return all;
  }();
  return contexts->at(gpu);
}

std::optional<GpuAllocation> CudaAllocationAt(const void* address) {
  unsigned type = 0;
  unsigned managed = 0;
  unsigned shareable = 0;
  uint64_t handle_types = 0;
  CUmemoryPool pool = nullptr;
  CUcontext context = nullptr;
  CUdeviceptr start = 0;
  size_t size = 0;
  GpuAllocation allocation;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                      CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                      CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
                      CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                      CU_POINTER_ATTRIBUTE_CONTEXT,
                      CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                      CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_BUFFER_ID};
  std::array<void*, names.size()> values = {&type,
                                            &managed,
                                            &shareable,
                                            &handle_types,
                                            static_cast<void*>(&pool),
                                            static_cast<void*>(&context),
                                            &start,
                                            &size,
                                            &allocation.gpu,
                                            &allocation.id};
  if (Cuda().cuPointerGetAttributes(names.size(), names.data(), values.data(),
                                    DevicePointer(address)) != CUDA_SUCCESS ||
      type != CU_MEMORYTYPE_DEVICE) {
    return std::nullopt;
  }
  allocation.range = allocation.reservation = {HostPointer(start), size};
  allocation.context = context;
  allocation.managed = managed != 0;
  allocation.shareable = !allocation.managed && shareable != 0;
  if (allocation.shareable || allocation.managed || pool != nullptr) return allocation;

  // For virtual memory, that range is the reservation, of which any part may be unmapped.
  const CudaScope scope(PrimaryContextOf(allocation.gpu).get());
  if (Cuda().cuMemGetAddressRange(&start, &size, DevicePointer(address)) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  allocation.range = {HostPointer(start), size};
  allocation.exports_descriptor = (handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0;
  return allocation;
}

absl::Status EnablePeerAccess(PrimaryContext& context, int other_gpu) {
  PrimaryContext& other = PrimaryContextOf(other_gpu);
  if (&other == &context) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(CUcontext others, other.get());
  const CUresult result = Cuda().cuCtxEnablePeerAccess(others, 0);
  if (result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) return absl::OkStatus();
  return CudaStatus("cuCtxEnablePeerAccess", result);
}

}  // namespace tensorferry
