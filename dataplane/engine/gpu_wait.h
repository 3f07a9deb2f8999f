// Waiting for a GPU without blocking. AfterCopy and GpuWait are used under the engine lock, and
// call `then` from a later poll.
#pragma once

#include <functional>
#include <memory>

#include "dataplane/engine/progress_engine.h"
#include "devices/gpu.h"

namespace tensorferry {

using GpuCallback = std::function<void(const absl::Status&)>;

// Waits for a copy that we queued. It cannot be cancelled, because the GPU is using the memory.
void AfterCopy(ProgressEngine& engine, std::shared_ptr<GpuEvent> copy, GpuCallback then)
    REQUIRES_ENGINE;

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
