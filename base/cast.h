// Conversions between float16, bfloat16, float32 and float64.
#pragma once

#include <cstddef>

#include "tensorferry/tensor.h"

namespace tensorferry {

bool CanCast(DType from, DType to);

// Rounds to the nearest value, ties to even, by way of float32 as PyTorch does. Both arrays must be
// aligned.
void Cast(DType from, const void* source, DType to, void* destination, size_t count);

}  // namespace tensorferry
