#pragma once

#include <mutex>
#include <span>

#include "devices/cuda/context.h"

namespace tensorferry {

// Queues one direction's copies on a stream of its own, which never waits for a caller's work.
class CudaCopier {
 public:
  enum class Direction { kPack, kUnpack };

  CudaCopier(Gpu& gpu, PrimaryContext& context, Direction direction)
      : gpu_(gpu), context_(context), direction_(direction) {}

  absl::StatusOr<std::shared_ptr<GpuEvent>> Copy(std::span<const Slice> slices, std::byte* packed);

  // What queued work uses until it has run.
  using Held = std::vector<std::shared_ptr<void>>;
  // The same on another stream, whose context is current.
  absl::Status CopyOn(CUstream stream, const Slice& slice, std::byte* packed, Held& held);

 private:
  absl::Status CreateStream();
  absl::Status Queue(CUstream stream, std::span<const Slice> slices, std::byte* packed, Held& held);
  absl::Status QueueCopy(CUstream stream, std::byte* tensor_side, std::byte* packed_side,
                         size_t size);
  absl::Status QueueKernel(CUstream stream, std::span<const Slice> slices, std::byte* packed,
                           Held& held);

  Gpu& gpu_;
  PrimaryContext& context_;
  const Direction direction_;
  std::mutex mutex_;
  CUstream stream_ = nullptr;
  CUfunction kernel_ = nullptr;
};

}  // namespace tensorferry
