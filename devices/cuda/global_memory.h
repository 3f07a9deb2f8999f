#pragma once

#include <cstdint>

namespace tensorferry {

// How kernels reach memory on a real GPU.
struct GlobalMemory {
  template <typename Word>
  __host__ __device__ Word& At(uint64_t address) {
    return *reinterpret_cast<Word*>(address);
  }
};

}  // namespace tensorferry
