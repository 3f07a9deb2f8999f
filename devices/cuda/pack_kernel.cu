#include "devices/cuda/pack_kernel.h"

namespace tensorferry {

struct GlobalMemory {
  template <typename Word>
  __host__ __device__ Word& At(uint64_t address) {
    return *reinterpret_cast<Word*>(address);
  }
};

extern "C" __global__ void tensorferry_pack(const PackTile* tiles, const StridedAxis* axes,
                                            uint32_t unpack) {
  const PackTile tile = tiles[blockIdx.x];
  GlobalMemory memory;
  MoveTile(tile, axes, unpack != 0, threadIdx.x, blockDim.x, memory);
}

}  // namespace tensorferry
