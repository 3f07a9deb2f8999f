// Waiting for a GPU without blocking. Both are used under the engine's lock, and call `then` from a
// later poll.
#pragma once

#include <functional>
#include <memory>

#include "dataplane/engine/progress_engine.h"
#include "devices/gpu.h"

namespace tensorferry {

using GpuCallback = std::function<void(const absl::Status&)>;

// For our own copy, which must be seen through.
void AfterCopy(ProgressEngine& engine, std::shared_ptr<GpuEvent> copy, GpuCallback then);

// For a caller's work. Dropping the result ends the wait.
[[nodiscard]] std::shared_ptr<void> AfterWork(ProgressEngine& engine, GpuEvents work,
                                              GpuCallback then);

}  // namespace tensorferry
