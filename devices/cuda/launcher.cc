#include "devices/cuda/launcher.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "devices/cuda/change_kernels.h"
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

// Each tile's changes are in order already, so this is a counting sort by tile.
Changes SortByTile(std::span<const uint32_t> positions, const std::byte* flips,
                   const FindChangesArguments& job) {
  std::vector<uint32_t> next(DivideUp(job.count, kChangeTile) + 1);
  for (const uint32_t position : positions) ++next[position / kChangeTile + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  Changes changes{job.element_size};
  changes.Resize(positions.size());
  for (size_t i = 0; i < positions.size(); ++i) {
    const size_t place = next[positions[i] / kChangeTile]++;
    changes.positions[place] = positions[i];
    std::memcpy(&changes.flips[place * job.element_size], flips + i * job.element_size,
                job.element_size);
  }
  return changes;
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
                                     {&find_changes_, kFindChangesKernelName},
                                     {&apply_changes_, kApplyChangesKernelName},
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

absl::StatusOr<const uint64_t*> CudaLauncher::Checksum(const Layout& bytes, uint64_t block_size,
                                                       CUstream stream, HeldBuffers& held) {
  // The sums come before the tables.
  const size_t sums = DivideUp(bytes.size(), block_size) * sizeof(uint64_t);
  const size_t size = sums + bytes.encoded_size();
  FERRY_ASSIGN_OR_RETURN(std::byte * on_host, Hold(size, Gpu::Place::kPinnedHost, held));
  FERRY_ASSIGN_OR_RETURN(std::byte * on_gpu, Hold(size, Gpu::Place::kOnGpu, held));
  bytes.Encode(std::fill_n(on_host, sums, std::byte{0}));
  FERRY_RETURN_IF_ERROR(QueueMemcpy(on_gpu, on_host, size, stream));
  ChecksumArguments job{bytes.TablesAt(on_gpu + sums), bytes.size(), block_size,
                        DevicePointer(on_gpu)};
  FERRY_RETURN_IF_ERROR(Launch(checksum_, DivideUp(job.size, kChecksumPiece), stream, &job));
  FERRY_RETURN_IF_ERROR(QueueMemcpy(on_host, on_gpu, sums, stream));
  return reinterpret_cast<const uint64_t*>(on_host);
}

absl::StatusOr<CudaLauncher::CollectChanges> CudaLauncher::FindChanges(Bytes before, Bytes after,
                                                                       size_t element_size,
                                                                       size_t max_count,
                                                                       CUstream stream,
                                                                       HeldBuffers& held) {
  // The kernel writes its list straight to the host, so only what it finds crosses the bus.
  constexpr auto kPinned = Gpu::Place::kPinnedHost;
  FERRY_ASSIGN_OR_RETURN(std::byte * flips, Hold(max_count * element_size, kPinned, held));
  FERRY_ASSIGN_OR_RETURN(std::byte * numbers,
                         Hold((1 + max_count) * sizeof(uint32_t), kPinned, held));
  FERRY_ASSIGN_OR_RETURN(std::byte * counter, Hold(sizeof(uint32_t), Gpu::Place::kOnGpu, held));
  auto* const count = reinterpret_cast<uint32_t*>(numbers);  // The positions follow it.
  *count = 0;
  FERRY_RETURN_IF_ERROR(QueueMemcpy(counter, numbers, sizeof(uint32_t), stream));
  FindChangesArguments job{.before = DevicePointer(before.data()),
                           .after = DevicePointer(after.data()),
                           .count = before.size() / element_size,
                           .element_size = element_size,
                           .max_found = max_count,
                           .found = DevicePointer(counter),
                           .positions = DevicePointer(numbers + sizeof(uint32_t)),
                           .flips = DevicePointer(flips)};
  FERRY_RETURN_IF_ERROR(Launch(find_changes_, DivideUp(job.count, kChangeTile), stream, &job));
  FERRY_RETURN_IF_ERROR(QueueMemcpy(numbers, counter, sizeof(uint32_t), stream));
  return [job, count, flips]() -> std::optional<Changes> {
    if (*count > job.max_found) return std::nullopt;
    return SortByTile({count + 1, *count}, flips, job);
  };
}

absl::Status CudaLauncher::ApplyChanges(const Changes& changes, const Layout& tensor,
                                        CUstream stream, HeldBuffers& held) {
  const size_t positions = tensor.encoded_size();
  const size_t flips = positions + changes.count() * sizeof(uint32_t);
  const size_t size = flips + changes.flips.size();
  FERRY_ASSIGN_OR_RETURN(std::byte * on_host, Hold(size, Gpu::Place::kPinnedHost, held));
  FERRY_ASSIGN_OR_RETURN(std::byte * on_gpu, Hold(size, Gpu::Place::kOnGpu, held));
  tensor.Encode(on_host);
  std::memcpy(on_host + positions, changes.positions.data(), flips - positions);
  std::memcpy(on_host + flips, changes.flips.data(), size - flips);
  FERRY_RETURN_IF_ERROR(QueueMemcpy(on_gpu, on_host, size, stream));
  ApplyChangesArguments job{tensor.TablesAt(on_gpu), changes.count(), changes.element_size,
                            DevicePointer(on_gpu + positions), DevicePointer(on_gpu + flips)};
  return Launch(apply_changes_, job.count, stream, &job);
}

absl::Status CudaLauncher::Compute(Elementwise job, CUstream stream) {
  return Launch(elementwise_, std::min(job.count + 1, kMaxElementwiseThreads), stream, &job);
}

}  // namespace tensorferry
