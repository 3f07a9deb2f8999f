// The kernel that packs and unpacks strided and scattered tensors. Each block moves one tile.
#pragma once

#include <cstdint>

#include "tensor/strided_index.h"

namespace tensorferry {

// Up to a few KiB of one tensor.
struct PackTile {
  uint64_t base;  // The tensor's first element.
  uint64_t run;
  uint64_t offset;  // In the tensor's row-major order.
  uint64_t packed;  // Where the same bytes lie side by side.
  uint32_t length;
  uint32_t word;  // 1, 2, 4, 8 or 16: it divides all of the above, and the strides.
  uint32_t first_axis;
  uint32_t axis_count;
};

inline constexpr char kPackKernelName[] = "tensorferry_pack";

struct alignas(16) SixteenBytes {
  uint64_t low;
  uint64_t high;
};

// One thread's share. `memory.template At<Word>(address)` is the word there.
template <typename Word, typename Memory>
FERRY_ON_HOST_AND_GPU void MoveWords(const PackTile& tile, const StridedAxis* axes, bool unpack,
                                     uint32_t thread, uint32_t threads, Memory& memory) {
  for (uint64_t at = thread * sizeof(Word); at < tile.length; at += threads * sizeof(Word)) {
    Word& strided = memory.template At<Word>(tile.base + DistanceToByte(tile.offset + at, tile.run,
                                                                        axes + tile.first_axis,
                                                                        tile.axis_count));
    Word& packed = memory.template At<Word>(tile.packed + at);
    unpack ? strided = packed : packed = strided;
  }
}

template <typename Memory>
FERRY_ON_HOST_AND_GPU void MoveTile(const PackTile& tile, const StridedAxis* axes, bool unpack,
                                    uint32_t thread, uint32_t threads, Memory& memory) {
  switch (tile.word) {
    case 16:
      return MoveWords<SixteenBytes>(tile, axes, unpack, thread, threads, memory);
    case 8:
      return MoveWords<uint64_t>(tile, axes, unpack, thread, threads, memory);
    case 4:
      return MoveWords<uint32_t>(tile, axes, unpack, thread, threads, memory);
    case 2:
      return MoveWords<uint16_t>(tile, axes, unpack, thread, threads, memory);
    default:
      return MoveWords<uint8_t>(tile, axes, unpack, thread, threads, memory);
  }
}

}  // namespace tensorferry
