#pragma once

namespace tensorferry {

// A link's timers run in ticks, each this fraction of the peer timeout. Silence is counted in ticks
// rather than time, so a process that was itself stopped blames neither its peers nor the path.
inline constexpr int kTicksPerTimeout = 10;

}  // namespace tensorferry
