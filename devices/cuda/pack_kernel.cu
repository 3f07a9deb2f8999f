#include "devices/cuda/global_memory.h"
#include "devices/cuda/pack_kernel.h"

namespace tensorferry {

extern "C" __global__ void tensorferry_pack(const PackTile* tiles, const StridedAxis* axes,
                                            uint32_t unpack) {
  const PackTile tile = tiles[blockIdx.x];
  GlobalMemory memory;
  MoveTile(tile, axes, unpack != 0, threadIdx.x, blockDim.x, memory);
}

}  // namespace tensorferry
