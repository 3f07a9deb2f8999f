// Where a strided tensor's bytes lie. The host's packer and the GPU's kernel both use this.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define FERRY_ON_HOST_AND_GPU __host__ __device__
#else
#define FERRY_ON_HOST_AND_GPU
#endif

namespace tensorferry {

struct StridedAxis {
  uint64_t extent;
  int64_t stride;  // In bytes.
};

// The distance in memory from a tensor's first element to its byte `offset` in row-major order. The
// tensor consists of runs of `run` contiguous bytes along `axes`, innermost first.
FERRY_ON_HOST_AND_GPU inline int64_t DistanceToByte(uint64_t offset, uint64_t run,
                                                    const StridedAxis* axes, size_t axis_count) {
  uint64_t index = offset / run;
  auto distance = static_cast<int64_t>(offset % run);
  for (size_t i = 0; i < axis_count; ++i) {
    distance += static_cast<int64_t>(index % axes[i].extent) * axes[i].stride;
    index /= axes[i].extent;
  }
  return distance;
}

}  // namespace tensorferry
