#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorferry {

using FoldedBytes = std::array<std::byte, 256>;

// Reduces the start of `bytes` to `folded`, so that the CRC-64/XZ of that start, continuing `crc`,
// is that of `folded`, continuing UINT64_MAX. `bytes` must be at least as long as `folded`. Returns
// the start's length, which is 0 if the processor has no carry-less multiplication.
size_t FoldForCrc64(std::span<const std::byte> bytes, uint64_t crc, FoldedBytes& folded);

}  // namespace tensorferry
