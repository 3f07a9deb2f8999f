#pragma once

#include <cstddef>

#include "tensor/cache_hints.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// Casts adjacent elements between two different dtypes that are IsCastableFloat, with the bits of
// CastFloat. Neither side need be aligned, and they must not overlap.
void CastFloats(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype,
                size_t count, Stores stores);

}  // namespace tensorferry
