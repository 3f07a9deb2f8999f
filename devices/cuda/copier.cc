#include "devices/cuda/copier.h"

#include <algorithm>
#include <array>
#include <bit>

#include "devices/cuda/pack_kernel.h"
#include "tensor/elementwise.h"

namespace tensorferry {
namespace {

constexpr char kPackKernelPtx[] =
#include "devices/cuda/pack_kernel.ptx.inc"
    ;

// A few copies beat a kernel, which has to wait for a free multiprocessor.
constexpr size_t kMaxCopies = 4;
constexpr uint64_t kTileSize = 16 << 10;
constexpr unsigned kThreadsPerTile = 256;
constexpr uint64_t kBufferSize = 8 << 20;  // Of a CudaStreamCopier.

// Empty if there are more than kMaxCopies.
std::vector<MutableBytes> FewRunsOf(std::span<const Slice> slices) {
  std::vector<MutableBytes> runs;
  for (const Slice& slice : slices) {
    for (uint64_t done = 0; done < slice.length; done += runs.back().size()) {
      if (runs.size() == kMaxCopies) return {};
      const MutableBytes run = slice.RunAt(done);
      runs.push_back(run.first(std::min<uint64_t>(run.size(), slice.length - done)));
    }
  }
  return runs;
}

struct PackPlan {
  PackPlan(std::span<const Slice> slices, uint64_t packed) {
    for (const Slice& slice : slices) {
      const StridedBytes& tensor = *slice.tensor;
      const uint64_t base = DevicePointer(tensor.base() + slice.shift);
      uint64_t bits = sizeof(SixteenBytes) | base | slice.offset | packed;
      for (const StridedAxis& axis : tensor.axes()) bits |= tensor.run_size() | axis.stride;
      for (uint64_t done = 0; done < slice.length; done += kTileSize) {
        const uint64_t length = std::min(kTileSize, slice.length - done);
        tiles.push_back({base, tensor.run_size(), slice.offset + done, packed + done,
                         static_cast<uint32_t>(length), 1U << std::countr_zero(bits | length),
                         static_cast<uint32_t>(axes.size()),
                         static_cast<uint32_t>(tensor.axes().size())});
      }
      axes.insert(axes.end(), tensor.axes().begin(), tensor.axes().end());
      packed += slice.length;
    }
  }

  std::vector<PackTile> tiles;
  std::vector<StridedAxis> axes;
};

}  // namespace

absl::StatusOr<std::shared_ptr<GpuEvent>> CudaCopier::Copy(std::span<const Slice> slices,
                                                           std::byte* packed) {
  FERRY_ASSIGN_OR_RETURN(CUcontext context, context_.get());
  const CudaScope scope(context);
  FERRY_RETURN_IF_ERROR(scope.status());
  const MutexLock lock(mutex_);
  if (stream_ == nullptr) FERRY_RETURN_IF_ERROR(CreateStream());
  const auto held = std::make_shared<Held>();
  const absl::Status queued = Queue(stream_, slices, packed, *held);
  absl::StatusOr<std::shared_ptr<GpuEvent>> event =
      queued.ok() ? CudaEvent::OnStream(context, stream_, held) : queued;
  if (!event.ok()) Cuda().cuStreamSynchronize(stream_);  // A part of it may have been queued.
  return event;
}

absl::Status CudaCopier::CopyOn(CUstream stream, const Slice& slice, std::byte* packed,
                                Held& held) {
  const MutexLock lock(mutex_);
  return Queue(stream, {&slice, 1}, packed, held);
}

absl::Status CudaCopier::CreateStream() {
  int lowest = 0;
  int highest = 0;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuCtxGetStreamPriorityRange, &lowest, &highest));
  return FERRY_CUDA(cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, highest);
}

absl::Status CudaCopier::Queue(CUstream stream, std::span<const Slice> slices, std::byte* packed,
                               Held& held) {
  if (const std::vector<MutableBytes> runs = FewRunsOf(slices); !runs.empty()) {
    for (MutableBytes run : runs) {
      FERRY_RETURN_IF_ERROR(QueueCopy(stream, run.data(), packed, run.size()));
      packed += run.size();
    }
    return absl::OkStatus();
  }
  if (direction_ == Direction::kPack && gpu_.AllocationAt(packed)) {
    return QueueKernel(stream, slices, packed, held);
  }
  // The kernel works within this GPU: another's memory may be out of its reach, and small accesses
  // across the bus are slow.
  size_t size = 0;
  for (const Slice& slice : slices) size += slice.length;
  FERRY_ASSIGN_OR_RETURN(const GpuBuffer local, gpu_.AllocateStaging(size, Gpu::Place::kOnGpu));
  held.push_back(local.owner);
  const bool unpack = direction_ == Direction::kUnpack;
  if (unpack) FERRY_RETURN_IF_ERROR(QueueCopy(stream, local.bytes.data(), packed, size));
  FERRY_RETURN_IF_ERROR(QueueKernel(stream, slices, local.bytes.data(), held));
  return unpack ? absl::OkStatus() : QueueCopy(stream, local.bytes.data(), packed, size);
}

absl::Status CudaCopier::QueueCopy(CUstream stream, std::byte* tensor_side, std::byte* packed_side,
                                   size_t size) {
  return direction_ == Direction::kPack ? QueueMemcpy(packed_side, tensor_side, size, stream)
                                        : QueueMemcpy(tensor_side, packed_side, size, stream);
}

absl::Status CudaCopier::QueueKernel(CUstream stream, std::span<const Slice> slices,
                                     std::byte* packed, Held& held) {
  if (kernel_ == nullptr) {
    FERRY_ASSIGN_OR_RETURN(kernel_, LoadKernel(kPackKernelPtx, kPackKernelName));
  }
  const PackPlan plan(slices, DevicePointer(packed));
  const Bytes tiles = std::as_bytes(std::span(plan.tiles));
  const Bytes axes = std::as_bytes(std::span(plan.axes));
  const size_t size = tiles.size() + axes.size();
  FERRY_ASSIGN_OR_RETURN(const GpuBuffer on_host,
                         gpu_.AllocateStaging(size, Gpu::Place::kPinnedHost));
  FERRY_ASSIGN_OR_RETURN(const GpuBuffer on_gpu, gpu_.AllocateStaging(size, Gpu::Place::kOnGpu));
  held.insert(held.end(), {on_host.owner, on_gpu.owner});
  std::copy(axes.begin(), axes.end(), std::copy(tiles.begin(), tiles.end(), on_host.bytes.begin()));

  CUdeviceptr tiles_on_gpu = DevicePointer(on_gpu.bytes.data());
  CUdeviceptr axes_on_gpu = tiles_on_gpu + tiles.size();
  uint32_t unpack = direction_ == Direction::kUnpack ? 1 : 0;
  std::array<void*, 3> arguments = {&tiles_on_gpu, &axes_on_gpu, &unpack};
  FERRY_RETURN_IF_ERROR(QueueMemcpy(on_gpu.bytes.data(), on_host.bytes.data(), size, stream));
  return FERRY_CUDA(cuLaunchKernel, kernel_, plan.tiles.size(), 1, 1, kThreadsPerTile, 1, 1,
                    /*sharedMemBytes=*/0, stream, arguments.data(), nullptr);
}

absl::StatusOr<std::shared_ptr<GpuEvent>> CudaStreamCopier::Copy(std::span<const GpuCopy> copies,
                                                                 CUstream stream) {
  FERRY_ASSIGN_OR_RETURN(CUcontext context, context_.get());
  const CudaScope scope(context);
  FERRY_RETURN_IF_ERROR(scope.status());
  const auto buffers = std::make_shared<Buffers>();
  absl::Status queued;
  for (const GpuCopy& copy : copies) {
    if (queued.ok()) queued = Queue(copy, stream, *buffers);
  }
  absl::StatusOr<std::shared_ptr<GpuEvent>> event =
      queued.ok() ? CudaEvent::OnStream(context, stream, buffers) : queued;
  if (!event.ok()) Cuda().cuStreamSynchronize(stream);  // A part of it may have been queued.
  return event;
}

absl::StatusOr<std::byte*> CudaStreamCopier::Use(GpuBuffer& buffer) {
  if (buffer.owner == nullptr) {
    FERRY_ASSIGN_OR_RETURN(buffer, gpu_.AllocateStaging(kBufferSize, Gpu::Place::kOnGpu));
  }
  return buffer.bytes.data();
}

absl::Status CudaStreamCopier::Queue(const GpuCopy& copy, CUstream stream, Buffers& buffers) {
  const size_t from_size = SizeOf(copy.from_dtype);
  const size_t to_size = SizeOf(copy.to_dtype);
  const bool casts = copy.from_dtype != copy.to_dtype;
  const bool packs = !copy.from.axes().empty() ||
                     (casts && reinterpret_cast<uintptr_t>(copy.from.base()) % from_size != 0);
  if (!packs && !casts) return QueueMemcpy(copy.to, copy.from.base(), copy.from.size(), stream);

  const uint64_t total = copy.from.size() / from_size;
  const uint64_t step = kBufferSize / std::max(from_size, to_size);
  for (uint64_t first = 0; first < total; first += step) {
    const uint64_t count = std::min(step, total - first);
    std::byte* piece = copy.from.base() + first * from_size;
    if (packs) {
      FERRY_ASSIGN_OR_RETURN(piece, Use(buffers.packed));
      const Slice slice{&copy.from, first * from_size, count * from_size};
      FERRY_RETURN_IF_ERROR(packer_.CopyOn(stream, slice, piece, buffers.held));
    }
    if (casts) {
      FERRY_ASSIGN_OR_RETURN(std::byte * cast, Use(buffers.cast));
      FERRY_RETURN_IF_ERROR(elementwise_.ComputeOn(
          stream, CastOf(copy.from_dtype, piece, copy.to_dtype, cast, count)));
      piece = cast;
    }
    FERRY_RETURN_IF_ERROR(QueueMemcpy(copy.to + first * to_size, piece, count * to_size, stream));
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
