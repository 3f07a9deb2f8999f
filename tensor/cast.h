// Copies between a strided tensor in host memory and its elements in row-major order, and casts
// them on the way. The dtypes must be the same, or both IsCastableFloat.
#pragma once

#include "tensor/strided.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

struct TypedBytes {
  const StridedBytes& bytes;
  DType dtype;
};

// Each takes `count` of the tensor's elements, from number `first` on.
void PackAndCast(TypedBytes from, uint64_t first, uint64_t count, std::byte* to, DType to_dtype,
                 Stores stores);
void CastAndUnpack(TypedBytes to, uint64_t first, uint64_t count, const std::byte* from,
                   DType from_dtype, Stores stores);

}  // namespace tensorferry
