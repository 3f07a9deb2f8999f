// The CUDA driver, opened at run time so that one binary serves hosts with and without it.
#pragma once

#include <cuda.h>

#include <string_view>

#include "base/status.h"

// cuda.h turns some of these names into versioned ones, here and wherever they are used.
#define FERRY_CUDA_FUNCTIONS(F)     \
  F(cuCtxEnablePeerAccess)          \
  F(cuCtxGetCurrent)                \
  F(cuCtxGetDevice)                 \
  F(cuCtxGetStreamPriorityRange)    \
  F(cuCtxPopCurrent)                \
  F(cuCtxPushCurrent)               \
  F(cuDeviceGet)                    \
  F(cuDeviceGetAttribute)           \
  F(cuDeviceGetCount)               \
  F(cuDeviceGetPCIBusId)            \
  F(cuDevicePrimaryCtxGetState)     \
  F(cuDevicePrimaryCtxRetain)       \
  F(cuEventCreate)                  \
  F(cuEventDestroy)                 \
  F(cuEventQuery)                   \
  F(cuEventRecord)                  \
  F(cuGetErrorString)               \
  F(cuInit)                         \
  F(cuIpcCloseMemHandle)            \
  F(cuIpcGetMemHandle)              \
  F(cuIpcOpenMemHandle)             \
  F(cuLaunchKernel)                 \
  F(cuMemAddressFree)               \
  F(cuMemAddressReserve)            \
  F(cuMemAlloc)                     \
  F(cuMemExportToShareableHandle)   \
  F(cuMemFree)                      \
  F(cuMemFreeHost)                  \
  F(cuMemGetAddressRange)           \
  F(cuMemHostAlloc)                 \
  F(cuMemHostGetDevicePointer)      \
  F(cuMemHostRegister)              \
  F(cuMemHostUnregister)            \
  F(cuMemImportFromShareableHandle) \
  F(cuMemMap)                       \
  F(cuMemRelease)                   \
  F(cuMemRetainAllocationHandle)    \
  F(cuMemSetAccess)                 \
  F(cuMemUnmap)                     \
  F(cuMemcpyAsync)                  \
  F(cuModuleGetFunction)            \
  F(cuModuleLoadData)               \
  F(cuPointerGetAttributes)         \
  F(cuStreamCreateWithPriority)     \
  F(cuStreamGetCtx)                 \
  F(cuStreamIsCapturing)            \
  F(cuStreamQuery)                  \
  F(cuStreamSynchronize)            \
  F(cuStreamWaitEvent)              \
  F(cuThreadExchangeStreamCaptureMode)

// Calls a driver function, and gives its result as a status.
#define FERRY_CUDA(function, ...) CudaStatus(#function, Cuda().function(__VA_ARGS__))

namespace tensorferry {

// The driver's entry points. They are set once, by OpenCudaDriver.
struct CudaDriver {
#define FERRY_DECLARE(function) decltype(&::function) function = nullptr;
  FERRY_CUDA_FUNCTIONS(FERRY_DECLARE)
#undef FERRY_DECLARE
};

// Loads and initialises the driver, once. The rest of this folder needs it to have succeeded.
absl::Status OpenCudaDriver();
const CudaDriver& Cuda();

absl::Status CudaStatus(std::string_view function, CUresult result);

inline CUdeviceptr DevicePointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}
inline std::byte* HostPointer(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tensorferry
