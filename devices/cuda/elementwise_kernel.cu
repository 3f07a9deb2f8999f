#include "devices/cuda/elementwise_kernel.h"
#include "devices/cuda/global_memory.h"

namespace tensorferry {

extern "C" __global__ void tensorferry_elementwise(const Elementwise job) {
  GlobalMemory memory;
  ComputeShare(job, uint64_t{blockIdx.x} * blockDim.x + threadIdx.x,
               uint64_t{gridDim.x} * blockDim.x, memory);
}

}  // namespace tensorferry
