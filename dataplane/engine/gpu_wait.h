// Waiting for a GPU without blocking, under the engine lock. AfterCopy and GpuWait call `then` from
// a later poll.
#pragma once

#include <functional>
#include <memory>

#include "dataplane/engine/progress_engine.h"
#include "devices/gpu.h"

namespace tensorferry {

using GpuCallback = std::function<void(const absl::Status&)>;

// Waits for work that we queued. It cannot be cancelled, because the GPU is using the memory.
void AfterCopy(ProgressEngine& engine, std::shared_ptr<GpuEvent> copy, GpuCallback then)
    REQUIRES_ENGINE;

// Called when the GPU starts to read a caller's memory. The result is called when it has stopped.
using OnGpuReading = std::function<GpuCallback()>;

// Has a thread of the GPU set `buffer` to a staging buffer, since allocating can wait for the GPU.
std::shared_ptr<GpuEvent> PostAllocation(Gpu& gpu, size_t size, Gpu::Place place,
                                         std::shared_ptr<GpuBuffer> buffer);
// Calls `then` with a staging buffer: at once if one is idle, and otherwise from a later poll.
void WithStaging(ProgressEngine& engine, Gpu& gpu, size_t size, Gpu::Place place,
                 std::function<void(const absl::StatusOr<GpuBuffer>&)> then) REQUIRES_ENGINE;

// A wait for the work that a caller queued on its own stream. Dropping it cancels the wait.
class GpuWait {
 public:
  void Start(ProgressEngine& engine, GpuEvents work, GpuCallback then) REQUIRES_ENGINE;
  void Cancel() { then_.reset(); }
  // From Start until Cancel, even once `then` has been called.
  bool active() const { return then_ != nullptr; }

 private:
  std::shared_ptr<GpuCallback> then_;
};

}  // namespace tensorferry
