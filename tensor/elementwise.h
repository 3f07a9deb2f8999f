#pragma once

#include <cstddef>

#include "tensor/elements.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// Bool, the integers, float16, bfloat16, float32 and float64.
inline bool HasArithmetic(DType dtype) { return dtype <= DType::kFloat64; }
// The last four of those.
inline bool IsCommonFloat(DType dtype) { return dtype >= DType::kFloat16 && HasArithmetic(dtype); }
// Those and the float8 dtypes. Weights can be cast among these.
inline bool IsCastableFloat(DType dtype) {
  return IsCommonFloat(dtype) || (dtype >= DType::kFloat8E4M3FN && dtype <= DType::kFloat8E8M0FNU);
}

// These need dtypes with arithmetic, memory aligned for them, and an `out` that overlaps no input.
// A cast may also be between two different castable floats on the host.
Elementwise CastOf(DType from, const void* source, DType to, void* out, size_t count);
Elementwise SumOf(DType dtype, const void* a, const void* b, bool b_is_scalar, void* out,
                  size_t count);

void ComputeOnHost(const Elementwise& job);

}  // namespace tensorferry
