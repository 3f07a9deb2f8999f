#pragma once

#include <cstddef>

namespace tensorferry {

inline constexpr size_t kHugePageSize = size_t{2} << 20;

// As mmap, but null on failure, and at an address where huge pages can be used. Linux chooses one
// only from 6.7, and then not always. `size` must be a whole number of pages.
std::byte* MapAligned(size_t size, int protection, int flags, int file = -1);

}  // namespace tensorferry
