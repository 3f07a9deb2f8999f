#include "tests/cuda/gpu_data.h"

#include <cstdio>
#include <stdexcept>
#include <string>

namespace tensorferry {
namespace {

CUdeviceptr Address(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

size_t ReservedFor(size_t size) { return 2 * (size / GpuData::kSegment + 1) * GpuData::kSegment; }

// The destructors have no one to throw to.
template <typename Action>
void IgnoringErrors(Action action) noexcept {
  try {
    action();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
}

}  // namespace

void* CudaSymbol(const char* name) {
  static void* const kDriver = dlopen("libcuda.so.1", RTLD_NOW);
  if (kDriver == nullptr) throw std::runtime_error("no CUDA driver; run `scripts/test cuda`");
  return dlsym(kDriver, name);
}

void CheckCuda(const char* function, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(function) + " failed with " + std::to_string(result));
}

simulated::Controls* Simulation() {
  return static_cast<simulated::Controls*>(CudaSymbol(simulated::kControlsSymbol));
}

int SecondGpu() {
  int count = 0;
  CALL_CUDA(cuInit, 0);
  CALL_CUDA(cuDeviceGetCount, &count);
  return count > 1 ? 1 : 0;
}

CurrentGpu::CurrentGpu(int gpu) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CALL_CUDA(cuInit, 0);
  CALL_CUDA(cuDeviceGet, &device, gpu);
  CALL_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  CALL_CUDA(cuCtxPushCurrent, context);
}

CurrentGpu::~CurrentGpu() {
  CUcontext popped = nullptr;
  IgnoringErrors([&] { CALL_CUDA(cuCtxPopCurrent, &popped); });
}

GpuData::GpuData(size_t size, int gpu, Allocator allocator)
    : size_(size), gpu_(gpu), allocator_(allocator) {
  const CurrentGpu current(gpu);
  CUdeviceptr address = 0;
  if (allocator == kPlain) {
    CALL_CUDA(cuMemAlloc, &address, std::max<size_t>(size, 1));
  } else if (allocator == kStreamOrdered) {
    CALL_CUDA(cuMemAllocAsync, &address, size, nullptr);
    CALL_CUDA(cuStreamSynchronize, nullptr);
  } else {
    CALL_CUDA(cuMemAddressReserve, &address, ReservedFor(size), 0, 0, 0);
  }
  data_ = reinterpret_cast<uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
  for (size_t at = 0; allocator >= kVirtual && at < size; at += kSegment) Map(at / kSegment);
}

void GpuData::Map(size_t segment) {
  const CurrentGpu current(gpu_);
  CUmemAllocationProp wanted{};
  wanted.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  wanted.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  wanted.location.id = gpu_;
  if (allocator_ == kVirtual)
    wanted.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  const CUmemAccessDesc access{wanted.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const CUdeviceptr start = Address(data_) + segment * kSegment;
  CUmemGenericAllocationHandle handle = 0;
  CALL_CUDA(cuMemCreate, &handle, kSegment, &wanted, 0);
  CALL_CUDA(cuMemMap, start, kSegment, 0, handle, 0);
  CALL_CUDA(cuMemSetAccess, start, kSegment, &access, 1);
  CALL_CUDA(cuMemRelease, handle);
  segments_.insert(segment);
}

void GpuData::Unmap(size_t segment) {
  const CurrentGpu current(gpu_);
  CALL_CUDA(cuMemUnmap, Address(data_) + segment * kSegment, kSegment);
  segments_.erase(segment);
}

GpuData::GpuData(const Data& contents, int gpu, Allocator allocator)
    : GpuData(contents.size(), gpu, allocator) {
  Write(contents.data());
}

GpuData::~GpuData() {
  IgnoringErrors([&] {
    const CurrentGpu current(gpu_);
    if (allocator_ < kVirtual) return CALL_CUDA(cuMemFree, Address(data_));
    while (!segments_.empty()) Unmap(*segments_.begin());
    CALL_CUDA(cuMemAddressFree, Address(data_), ReservedFor(size_));
  });
}

TensorView GpuData::OnGpu(TensorView view) const {
  view.device = {DeviceType::kGpu, gpu_};
  return view;
}

void GpuData::Write(const void* from) const {
  if (size_ == 0) return;
  const CurrentGpu current(gpu_);
  CALL_CUDA(cuMemcpyHtoD, Address(data_), from, size_);
  CALL_CUDA(cuStreamSynchronize, nullptr);  // The copy returns once it has read `from`.
}

Data GpuData::Read() const { return Download(view()); }

Data Download(const TensorView& on_gpu) {
  if (on_gpu.device.type != DeviceType::kGpu) throw std::runtime_error("it is not on a GPU");
  const CurrentGpu current(on_gpu.device.index);
  Data data(on_gpu.byte_size());
  if (!data.empty()) CALL_CUDA(cuMemcpyDtoH, data.data(), Address(on_gpu.data), data.size());
  return data;
}

HeldStream::HeldStream(int gpu, Which which) : gpu_(gpu) {
  const CurrentGpu current(gpu);
  CALL_CUDA(cuMemHostAlloc, &flag_, sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP);
  *static_cast<uint32_t*>(flag_) = 0;
  if (which == kNew) CALL_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  CALL_CUDA(cuStreamWaitValue32, stream_, Address(flag_), 1, CU_STREAM_WAIT_VALUE_GEQ);
}

HeldStream::~HeldStream() {
  IgnoringErrors([&] { Finish(); });
}

void HeldStream::QueueCopy(const TensorView& from, const TensorView& to) const {
  const CurrentGpu current(gpu_);
  CALL_CUDA(cuMemcpyAsync, Address(to.data), Address(from.data), from.byte_size(), stream_);
}

void HeldStream::Release() const { std::atomic_ref(*static_cast<uint32_t*>(flag_)) = 1; }

void HeldStream::Finish() const {
  Release();
  const CurrentGpu current(gpu_);
  CALL_CUDA(cuStreamSynchronize, stream_);
}

Capture::Capture() {
  CALL_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  CALL_CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

bool Capture::End() const {
  CUgraph graph = nullptr;
  return TRY_CUDA(cuStreamEndCapture, stream_, &graph) == CUDA_SUCCESS;
}

}  // namespace tensorferry
