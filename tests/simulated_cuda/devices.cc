// Devices and contexts.

#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "tests/simulated_cuda/state.h"

namespace tensorferry::simulated {

Controls tensorferry_simulated_controls;

namespace {

constexpr int kDeepestStack = 16;

std::array<CUctx_st, kDeviceCount> primary_contexts;
thread_local std::array<CUcontext, kDeepestStack> stack;
thread_local int depth = 0;
bool driver_is_held_up = false;

bool IsDevice(CUdevice device) { return device >= 0 && device < kDeviceCount; }

}  // namespace

Held LockForQuery() {
  static auto* const mutex = new std::recursive_mutex;
  return Held(*mutex);
}

Held Lock() {
  Held lock = LockForQuery();
  for (; driver_is_held_up; lock.lock()) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return lock;
}

void HoldDriverUp(bool holds) { driver_is_held_up = holds; }

void Require(bool rule_kept, const char* rule) {
  if (rule_kept) return;
  std::fprintf(stderr, "simulated CUDA driver: %s\n", rule);
  std::abort();
}

CUcontext CurrentOrNull() { return depth > 0 ? stack[depth - 1] : nullptr; }

CUcontext Current() {
  Require(depth > 0, "no context is current");
  return CurrentOrNull();
}

}  // namespace tensorferry::simulated

using namespace tensorferry::simulated;

CUresult cuInit(unsigned /*flags*/) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && *visible == '\0' ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  return *text = "simulated", CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* name, void** function, int /*version*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (result != nullptr) {
    *result =
        *function != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return *count = kDeviceCount, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return IsDevice(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, size, "Simulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid, device + 1, sizeof(*uuid));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice device) {
  std::snprintf(text, size, "0000:%02X:00.0", 0xA0 + device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? 0xA0 + device : 0;
  return IsDevice(device) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*device*/) {
  return *bytes = controls().capacity, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  const auto lock = LockForQuery();
  *context = &primary_contexts[device];
  if ((*context)->active) return CUDA_SUCCESS;
  **context = {device, true, NewStream(*context)};
  ++controls().contexts;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  const auto lock = LockForQuery();
  *flags = 0;
  *active = primary_contexts[device].active ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  Require(depth < kDeepestStack, "contexts are pushed but not popped");
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (context != nullptr) *context = Current();
  --depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CurrentOrNull(), CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice* device) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  return *device = Current()->device, CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  if (context == nullptr) context = CurrentOrNull();
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return *id = context->device + 1, CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice other) {
  return *can = device != other && controls().has_peer_access ? 1 : 0, CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext other, unsigned /*flags*/) {
  const auto lock = Lock();
  if (other == Current() || !controls().has_peer_access) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  return std::exchange(Current()->reaches_other, true) ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
                                                       : CUDA_SUCCESS;
}
