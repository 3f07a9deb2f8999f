#pragma once

#include <span>

#include "base/mutex.h"
#include "devices/cuda/context.h"

namespace tensorferry {

// Packs or unpacks tensors on a stream of its own, which never waits for a caller's work. A CudaGpu
// has one for each direction. Any thread may call it.
class CudaCopier {
 public:
  enum class Direction { kPack, kUnpack };

  CudaCopier(Gpu& gpu, PrimaryContext& context, Direction direction)
      : gpu_(gpu), context_(context), direction_(direction) {}

  absl::StatusOr<std::shared_ptr<GpuEvent>> Copy(std::span<const Slice> slices, std::byte* packed);

  // Buffers that must live until the queued work has run.
  using Held = std::vector<MemoryOwner>;
  // The same on another stream, whose context is current.
  absl::Status CopyOn(CUstream stream, const Slice& slice, std::byte* packed, Held& held);

 private:
  absl::Status CreateStream() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Queue(CUstream stream, std::span<const Slice> slices, std::byte* packed, Held& held)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status QueueCopy(CUstream stream, std::byte* tensor_side, std::byte* packed_side,
                         size_t size);
  absl::Status QueueKernel(CUstream stream, std::span<const Slice> slices, std::byte* packed,
                           Held& held) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Gpu& gpu_;
  PrimaryContext& context_;
  const Direction direction_;
  Mutex mutex_;
  CUstream stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
  CUfunction kernel_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace tensorferry
