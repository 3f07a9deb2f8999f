#pragma once

#include <memory>
#include <span>

#include "base/mutex.h"
#include "devices/cuda/context.h"
#include "devices/cuda/elementwise_launcher.h"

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

// Packs, casts and copies tensors on a caller's stream, through at most 16 MiB of GPU memory. A
// CudaGpu owns it, and any thread may call it.
class CudaStreamCopier {
 public:
  CudaStreamCopier(Gpu& gpu, PrimaryContext& context) : gpu_(gpu), context_(context) {}

  absl::StatusOr<std::shared_ptr<GpuEvent>> Copy(std::span<const GpuCopy> copies, CUstream stream);

 private:
  // One stream uses them in order, so all the pieces share them.
  struct Buffers {
    GpuBuffer packed;
    GpuBuffer cast;
    CudaCopier::Held held;
  };

  absl::Status Queue(const GpuCopy& copy, CUstream stream, Buffers& buffers);
  absl::StatusOr<std::byte*> Use(GpuBuffer& buffer);

  Gpu& gpu_;
  PrimaryContext& context_;
  // Not shared with transfers, since a launch behind a caller's long queue can block.
  CudaCopier packer_{gpu_, context_, CudaCopier::Direction::kPack};
  CudaElementwiseLauncher elementwise_{context_};
};

}  // namespace tensorferry
