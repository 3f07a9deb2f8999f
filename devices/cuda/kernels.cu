// The entry points of all the kernels. Their work is in headers, which the simulated driver runs
// too.

#include "devices/cuda/checksum_kernel.h"
#include "devices/cuda/copy_kernel.h"
#include "devices/cuda/elementwise_kernel.h"

namespace tensorferry {
namespace {

struct GlobalMemory {
  template <typename T>
  __host__ __device__ T& At(uint64_t address) {
    return *reinterpret_cast<T*>(address);
  }
};

__device__ uint64_t Thread() { return uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace

extern "C" __global__ void tensorferry_copy(const CopyArguments job) {
  GlobalMemory memory;
  CopyTile(job, Thread() / kLanes, threadIdx.x % kLanes, memory);
}

extern "C" __global__ void tensorferry_cast(const CopyArguments job) {
  GlobalMemory memory;
  CastTile(job, Thread() / kLanes, threadIdx.x % kLanes, memory);
}

extern "C" __global__ void tensorferry_checksum(const ChecksumArguments job) {
  GlobalMemory memory;
  if (const uint64_t term = ChecksumTerm(job, Thread(), memory); term != 0) {
    atomicXor(reinterpret_cast<unsigned long long*>(job.sum), term);
  }
}

extern "C" __global__ void tensorferry_elementwise(const Elementwise job) {
  GlobalMemory memory;
  ComputeShare(job, Thread(), uint64_t{gridDim.x} * blockDim.x, memory);
}

}  // namespace tensorferry
