#include "devices/cuda/launcher.h"

#include <algorithm>

#include "devices/cuda/checksum_kernel.h"
#include "devices/cuda/copy_kernel.h"
#include "devices/cuda/elementwise_kernel.h"

namespace tensorferry {
namespace {

// Machine code for the GPUs that the toolkit knows, and PTX for any other GPU or an older driver.
alignas(uint64_t) constexpr char kKernelsFatbin[] =
#include "devices/cuda/kernels.fatbin.inc"
    ;
constexpr char kKernelsPtx[] =
#include "devices/cuda/kernels.ptx.inc"
    ;

constexpr uint64_t kThreadsPerBlock = 128;
constexpr uint64_t kMaxElementwiseThreads = 1 << 20;
constexpr uint64_t kBufferSize = 8 << 20;

uint64_t DivideUp(uint64_t count, uint64_t each) { return (count + each - 1) / each; }

absl::Status Launch(CUfunction kernel, uint64_t threads, CUstream stream, void* argument) {
  return FERRY_CUDA(cuLaunchKernel, kernel, DivideUp(threads, kThreadsPerBlock), 1, 1,
                    kThreadsPerBlock, 1, 1, /*sharedMemBytes=*/0, stream, &argument, nullptr);
}

// Calls use(to, from, length) for the first runs that both ends have. Returns whether that was all.
template <typename Use>
bool ForFewRuns(const GpuCopy& copy, Use use) {
  const LayoutTables from = copy.from.tables();
  const LayoutTables to = copy.to.tables();
  uint64_t at = 0;
  for (size_t i = 0; i < Gpu::kMaxPlainRuns && at < copy.from.size(); ++i) {
    const LayoutRun source = from.RunAt(from.PartAt(at), at);
    const LayoutRun target = to.RunAt(to.PartAt(at), at);
    const uint64_t length = std::min(source.length, target.length);
    use(HostPointer(target.address), HostPointer(source.address), length);
    at += length;
  }
  return at == copy.from.size();
}

}  // namespace

absl::Status CudaLauncher::Load() {
  const MutexLock lock(load_mutex_);
  if (loaded_) return absl::OkStatus();
  CUmodule module = nullptr;
  if (Cuda().cuModuleLoadData(&module, kKernelsFatbin) != CUDA_SUCCESS) {
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuModuleLoadData, &module, kKernelsPtx));
  }
  for (const auto& [kernel, name] : {std::pair<CUfunction*, const char*>{&copy_, kCopyKernelName},
                                     {&cast_, kCastKernelName},
                                     {&checksum_, kChecksumKernelName},
                                     {&elementwise_, kElementwiseKernelName}}) {
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuModuleGetFunction, kernel, module, name));
  }
  loaded_ = true;
  return absl::OkStatus();
}

bool CudaLauncher::NeedsKernel(const GpuCopy& copy) {
  return copy.from_dtype != copy.to_dtype || !ForFewRuns(copy, [](auto...) {});
}

absl::StatusOr<std::byte*> CudaLauncher::Hold(size_t size, Gpu::Place place, HeldBuffers& held) {
  FERRY_ASSIGN_OR_RETURN(GpuBuffer buffer, gpu_.AllocateStaging(size, place));
  held.push_back(std::move(buffer.owner));
  return buffer.bytes.data();
}

absl::Status CudaLauncher::Copy(const GpuCopy& copy, CUstream stream, CUstream uploads,
                                HeldBuffers& held) {
  if (!NeedsKernel(copy)) {
    absl::Status status;
    ForFewRuns(copy, [&](std::byte* to, const std::byte* from, uint64_t length) {
      status.Update(QueueMemcpy(to, from, length, stream));
    });
    return status;
  }
  const size_t first = copy.from.encoded_size();
  const size_t size = first + copy.to.encoded_size();
  FERRY_ASSIGN_OR_RETURN(std::byte * on_host, Hold(size, Gpu::Place::kPinnedHost, held));
  FERRY_ASSIGN_OR_RETURN(std::byte * on_gpu, Hold(size, Gpu::Place::kOnGpu, held));
  copy.from.Encode(on_host);
  copy.to.Encode(on_host + first);
  FERRY_RETURN_IF_ERROR(QueueMemcpy(on_gpu, on_host, size, uploads));
  if (uploads != stream) {
    CudaEvent uploaded;
    FERRY_RETURN_IF_ERROR(uploaded.Record(uploads));
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuStreamWaitEvent, stream, uploaded.get(), 0));
  }
  const bool casts = copy.from_dtype != copy.to_dtype;
  CopyArguments job{copy.from.TablesAt(on_gpu), copy.to.TablesAt(on_gpu + first),
                    copy.from.size() / (casts ? SizeOf(copy.from_dtype) : 1),
                    static_cast<uint32_t>(copy.from_dtype), static_cast<uint32_t>(copy.to_dtype)};
  return Launch(casts ? cast_ : copy_,
                DivideUp(job.count, casts ? kTileElements : kTileBytes) * kLanes, stream, &job);
}

absl::Status CudaLauncher::CopyThroughBuffer(const GpuCopy& copy, CUstream stream,
                                             HeldBuffers& held) {
  FERRY_ASSIGN_OR_RETURN(std::byte * buffer, Hold(kBufferSize, Gpu::Place::kOnGpu, held));
  const size_t from_size = SizeOf(copy.from_dtype);
  const size_t to_size = SizeOf(copy.to_dtype);
  const LayoutTables to = copy.to.tables();
  for (uint64_t at = 0; at < copy.to.size();) {
    const LayoutRun run = to.RunAt(to.PartAt(at), at);
    const uint64_t length = std::min(run.length, kBufferSize);
    const GpuCopy piece{copy.from.Window({at / to_size * from_size, length / to_size * from_size}),
                        Layout({buffer, length}), copy.from_dtype, copy.to_dtype};
    FERRY_RETURN_IF_ERROR(Copy(piece, stream, stream, held));
    FERRY_RETURN_IF_ERROR(QueueMemcpy(HostPointer(run.address), buffer, length, stream));
    at += length;
  }
  return absl::OkStatus();
}

absl::StatusOr<const uint64_t*> CudaLauncher::Checksum(const Layout& bytes, CUstream stream,
                                                       HeldBuffers& held) {
  // The sum comes before the tables.
  const size_t size = sizeof(uint64_t) + bytes.encoded_size();
  FERRY_ASSIGN_OR_RETURN(std::byte * on_host, Hold(size, Gpu::Place::kPinnedHost, held));
  FERRY_ASSIGN_OR_RETURN(std::byte * on_gpu, Hold(size, Gpu::Place::kOnGpu, held));
  bytes.Encode(std::fill_n(on_host, sizeof(uint64_t), std::byte{0}));
  FERRY_RETURN_IF_ERROR(QueueMemcpy(on_gpu, on_host, size, stream));
  ChecksumArguments job{bytes.TablesAt(on_gpu + sizeof(uint64_t)), bytes.size(),
                        DevicePointer(on_gpu)};
  FERRY_RETURN_IF_ERROR(Launch(checksum_, DivideUp(job.size, kChecksumPiece), stream, &job));
  FERRY_RETURN_IF_ERROR(QueueMemcpy(on_host, on_gpu, sizeof(uint64_t), stream));
  return reinterpret_cast<const uint64_t*>(on_host);
}

absl::Status CudaLauncher::Compute(Elementwise job, CUstream stream) {
  return Launch(elementwise_, std::min(job.count + 1, kMaxElementwiseThreads), stream, &job);
}

}  // namespace tensorferry
