// The entry points of all the kernels. Their work is in headers, which the simulated driver runs
// too.

#include "devices/cuda/change_kernels.h"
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
  __device__ void AtomicXor(uint64_t address, uint64_t bits) {
    atomicXor(&At<unsigned long long>(address), bits);
  }
  __device__ uint32_t AtomicAdd(uint64_t address, uint32_t count) {
    return atomicAdd(&At<unsigned>(address), count);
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
  AddChecksumTerm(job, Thread(), memory);
}

extern "C" __global__ void tensorferry_find_changes(const FindChangesArguments job) {
  GlobalMemory memory;
  FindChangesInTile(job, Thread(), memory);
}

extern "C" __global__ void tensorferry_apply_changes(const ApplyChangesArguments job) {
  GlobalMemory memory;
  ApplyChange(job, Thread(), memory);
}

extern "C" __global__ void tensorferry_elementwise(const Elementwise job) {
  GlobalMemory memory;
  ComputeShare(job, Thread(), uint64_t{gridDim.x} * blockDim.x, memory);
}

}  // namespace tensorferry
