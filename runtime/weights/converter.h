#pragma once

#include "runtime/weights/fetch/read_plan.h"

namespace tensorferry {

// Casts a piece that came in its published dtype into its target, and returns once it is there.
absl::Status Convert(const std::byte* from, const Target& target, const Box& box);

}  // namespace tensorferry
