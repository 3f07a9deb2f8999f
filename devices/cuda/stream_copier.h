#pragma once

#include <memory>
#include <span>

#include "devices/cuda/copier.h"
#include "devices/cuda/elementwise_launcher.h"

namespace tensorferry {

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
