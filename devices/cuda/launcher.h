#pragma once

#include <atomic>

#include "base/mutex.h"
#include "devices/cuda/work_queue.h"

namespace tensorferry {

// Turns copies, checksums, changes and arithmetic into one GPU's launches. A CudaGpu owns it. Any
// thread may call it, with the context current.
class CudaLauncher {
 public:
  explicit CudaLauncher(Gpu& gpu) : gpu_(gpu) {}

  // Waits for the kernels that the GPU is running. Call it before anything that needs ours.
  absl::Status Load();
  bool loaded() const { return loaded_; }
  static bool NeedsKernel(const GpuCopy& copy);

  // A kernel's tables go up on `uploads`, which may be another stream so that they overlap the
  // work before.
  absl::Status Copy(const GpuCopy& copy, CUstream stream, CUstream uploads, HeldBuffers& held);
  // The same, to another GPU that this one's kernels may be unable to reach.
  absl::Status CopyThroughBuffer(const GpuCopy& copy, CUstream stream, HeldBuffers& held);
  // The result is where ContinueCrc's sum for each block will be.
  absl::StatusOr<const uint64_t*> Checksum(const Layout& bytes, uint64_t block_size,
                                           CUstream stream, HeldBuffers& held);
  // The result collects what was found, once the work has run and while `held` lives.
  using CollectChanges = std::function<std::optional<Changes>()>;
  absl::StatusOr<CollectChanges> FindChanges(Bytes before, Bytes after, size_t element_size,
                                             size_t max_count, CUstream stream, HeldBuffers& held);
  absl::Status ApplyChanges(const Changes& changes, const Layout& tensor, CUstream stream,
                            HeldBuffers& held);
  absl::Status Compute(Elementwise job, CUstream stream);

 private:
  absl::StatusOr<std::byte*> Hold(size_t size, Gpu::Place place, HeldBuffers& held);

  Gpu& gpu_;
  Mutex load_mutex_;
  std::atomic<bool> loaded_ = false;  // The kernels are fixed from then on.
  CUfunction copy_ = nullptr;
  CUfunction cast_ = nullptr;
  CUfunction checksum_ = nullptr;
  CUfunction find_changes_ = nullptr;
  CUfunction apply_changes_ = nullptr;
  CUfunction elementwise_ = nullptr;
};

}  // namespace tensorferry
