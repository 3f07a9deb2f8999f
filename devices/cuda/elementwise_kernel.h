// The kernel that adds and casts.
#pragma once

#include <cstdint>

#include "tensor/elements.h"

namespace tensorferry {

inline constexpr char kElementwiseKernelName[] = "tensorferry_elementwise";

// One thread's share. `memory.template At<Word>(address)` is the word there.
template <typename Memory>
FERRY_ON_HOST_AND_GPU void ComputeShare(const Elementwise& job, uint64_t thread, uint64_t threads,
                                        Memory& memory) {
  const auto element = [&](auto type, const void* base, uint64_t i) -> auto& {
    return memory.template At<decltype(type)>(reinterpret_cast<uint64_t>(base) + i * sizeof(type));
  };
  for (uint64_t i = thread; i < job.count; i += threads) {
    WithElementType(job.dtype, [&](auto from) {
      const auto a = element(from, job.a, i);
      if (job.b != nullptr) {
        element(from, job.out, i) = AddElements(a, element(from, job.b, job.b_is_scalar ? 0 : i));
        return;
      }
      WithElementType(job.out_dtype,
                      [&](auto to) { element(to, job.out, i) = CastElement<decltype(to)>(a); });
    });
  }
}

}  // namespace tensorferry
