#pragma once

#include <cstddef>

#include "tensor/elements.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// Bool, the integers, float16, bfloat16, float32 and float64.
inline bool HasArithmetic(DType dtype) { return dtype <= DType::kFloat64; }
// The last four of those.
inline bool IsCommonFloat(DType dtype) { return dtype >= DType::kFloat16 && HasArithmetic(dtype); }

// These need dtypes with arithmetic, memory aligned for them, and an `out` that overlaps no input.
Elementwise CastOf(DType from, const void* source, DType to, void* out, size_t count);
Elementwise SumOf(DType dtype, const void* a, const void* b, bool b_is_scalar, void* out,
                  size_t count);

void ComputeOnHost(const Elementwise& job);

}  // namespace tensorferry
