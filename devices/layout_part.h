// The tables of a Layout, as both the host and the GPU's kernels read them.
#pragma once

#include <cstdint>

#include "tensor/strided_index.h"

namespace tensorferry {

// A range of one strided tensor, or of a list of its blocks.
struct LayoutPart {
  uint64_t start;  // In the layout.
  uint64_t length;
  uint64_t skip;  // How many of the tensor's bytes, or its first block's, come before the range.
  uint64_t base;  // The address of the first element, of block 0 if there are blocks.
  uint64_t run;
  uint64_t block_size;  // 0 without blocks.
  int64_t block_stride;
  uint32_t first_block;  // An index into the block numbers.
  uint32_t first_axis;
  uint32_t axis_count;
  uint32_t word;  // 1, 2, 4, 8 or 16: it divides the addresses and lengths of all the runs.
};

// Adjacent bytes.
struct LayoutRun {
  uint64_t address;
  uint64_t length;
};

// Not inlined, because the driver would take seconds to compile so many copies of its divisions.
FERRY_ON_HOST_AND_GPU __attribute__((noinline)) inline LayoutRun RunOfPart(const LayoutPart& part,
                                                                           uint64_t offset,
                                                                           const StridedAxis* axes,
                                                                           const int64_t* blocks) {
  const uint64_t in_part = offset - part.start;
  uint64_t at = in_part + part.skip;
  uint64_t address = part.base;
  if (part.block_size != 0) {
    const uint64_t block = at / part.block_size;
    address += blocks[part.first_block + block] * part.block_stride;
    at -= block * part.block_size;
  }
  uint64_t length = part.run - at;
  if (part.axis_count != 0) {
    length = part.run - at % part.run;
    at = DistanceToByte(at, part.run, axes + part.first_axis, part.axis_count);
  }
  return {address + at, length < part.length - in_part ? length : part.length - in_part};
}

struct LayoutTables {
  // The part that holds byte `offset` of the layout.
  FERRY_ON_HOST_AND_GPU const LayoutPart& PartAt(uint64_t offset) const {
    uint32_t low = 0;
    for (uint32_t high = part_count; high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      (parts[middle].start <= offset ? low : high) = middle;
    }
    return parts[low];
  }

  // From byte `offset` of the layout, which lies in `part`, to the end of its run.
  FERRY_ON_HOST_AND_GPU LayoutRun RunAt(const LayoutPart& part, uint64_t offset) const {
    return RunOfPart(part, offset, axes, blocks);
  }

  const LayoutPart* parts;
  const StridedAxis* axes;
  const int64_t* blocks;
  uint32_t part_count;
};

}  // namespace tensorferry
