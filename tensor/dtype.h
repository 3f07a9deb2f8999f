#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

#include "tensorferry/tensor.h"

namespace tensorferry {

// The inverse of NameOf.
absl::StatusOr<DType> ParseDType(std::string_view name);

// "float32[2,3]".
std::string DescribeTensor(DType dtype, const Dims& shape);

// The number of elements times `element_size`, refusing negative extents and overflow.
absl::StatusOr<uint64_t> CheckedByteSize(uint64_t element_size, const Dims& shape);

}  // namespace tensorferry
