#pragma once

#include <cstdint>

namespace tensorferry {

// A program in the guest tells the instruction counter when to count by running code at these
// addresses, which nothing else uses.
inline constexpr uint64_t kStartMark = uint64_t{1} << 44;
inline constexpr uint64_t kStopMark = kStartMark + 1;

}  // namespace tensorferry
