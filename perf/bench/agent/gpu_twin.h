#pragma once

#include "absl/status/statusor.h"

#include "devices/gpu.h"
#include "perf/common/stamped_buffer.h"

namespace tensorferry {

// A StampedBuffer's copy in GPU memory. Its calls wait for the GPU.
class GpuTwin {
 public:
  // `host` must outlive it.
  static absl::StatusOr<GpuTwin> Of(const StampedBuffer& host, int gpu);

  TensorView view() const;
  // These move only what `coverage` covers.
  absl::Status Upload(Coverage coverage) const { return Copy(coverage, /*up=*/true); }
  absl::Status Download(Coverage coverage) const { return Copy(coverage, /*up=*/false); }

 private:
  absl::Status Copy(Coverage coverage, bool up) const;
  absl::Status CopyView(TensorView part, bool up) const;

  const StampedBuffer* host_ = nullptr;
  Gpu* gpu_ = nullptr;
  std::shared_ptr<void> memory_;
};

}  // namespace tensorferry
