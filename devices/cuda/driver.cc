#include "devices/cuda/driver.h"

#include <dlfcn.h>

#include "base/text.h"

#define FERRY_QUOTE(text) #text

namespace tensorferry {
namespace {

CudaDriver driver;

template <typename Function>
bool Resolve(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

absl::Status Open() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return Error(absl::StatusCode::kNotFound, "there is no CUDA driver (", dlerror(), ")");
  }
#define FERRY_RESOLVE(function)                                                    \
  if (!Resolve(library, FERRY_QUOTE(function), driver.function)) {                 \
    return absl::NotFoundError("the CUDA driver is too old: it lacks " #function); \
  }
  FERRY_CUDA_FUNCTIONS(FERRY_RESOLVE)
#undef FERRY_RESOLVE

  const CUresult result = driver.cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE) {
    return absl::NotFoundError(
        "the CUDA driver finds no device; see `nvidia-smi` and CUDA_VISIBLE_DEVICES");
  }
  return WithContext("the CUDA driver does not start", CudaStatus("cuInit", result));
}

}  // namespace

absl::Status OpenCudaDriver() {
  static const auto* const kStatus = new absl::Status(Open());
  return *kStatus;
}

const CudaDriver& Cuda() { return driver; }

absl::Status CudaStatus(std::string_view function, CUresult result) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  driver.cuGetErrorString(result, &text);
  return Error(result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                                  : absl::StatusCode::kInternal,
               Absl(function), " failed with CUDA error ", static_cast<int>(result), ", ",
               text != nullptr ? text : "which is unknown");
}

}  // namespace tensorferry
