#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorferry {

struct DifferingLine {
  uint64_t mask;  // Bit i is set if byte i differs.
  size_t offset;
};

// Compares `size` bytes, a multiple of 64, and lists the lines of 64 bytes that differ. `found` has
// room for all of them. Returns their number.
size_t FindDifferingLines(const std::byte* a, const std::byte* b, size_t size,
                          DifferingLine* found);

}  // namespace tensorferry
