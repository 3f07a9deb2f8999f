#pragma once

#include <vector>

#include "base/clock.h"
#include "runtime/weights/planner.h"

namespace tensorferry {

// Waits for a caller's GPU work, or with endless patience for our own. False if patience ran out.
absl::StatusOr<bool> AwaitGpu(GpuEvent& event, const Patience& patience);

// Casts a piece that came in its published dtype into its target, and returns once it is there.
absl::Status Convert(const std::byte* from, const Target& target, const Box& box);

}  // namespace tensorferry
