#include "devices/cuda/stream_copier.h"

#include <algorithm>

#include "base/status.h"
#include "tensor/elementwise.h"

namespace tensorferry {
namespace {

constexpr uint64_t kBufferSize = 8 << 20;

}  // namespace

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
