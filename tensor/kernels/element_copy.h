// Copies elements that do not adjoin: gathers, scatters and transposes. An element is any number of
// bytes at any alignment, and strides are in bytes. Only the destination's elements are written,
// but a few bytes between two of the source's may be read.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/cache_hints.h"

namespace tensorferry {

template <typename Byte>
struct Matrix {
  Byte* At(size_t row, size_t column) const {
    return first + static_cast<int64_t>(row) * row_stride +
           static_cast<int64_t>(column) * column_stride;
  }
  Matrix Transposed() const { return {first, column_stride, row_stride}; }

  Byte* first;
  int64_t row_stride;
  int64_t column_stride;
};

void CopyElements(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                  size_t count, size_t element);

// Works in tiles, so that both sides use whole cache lines whichever way their elements adjoin.
// `stores` is a hint.
void CopyMatrix(Matrix<std::byte> to, Matrix<const std::byte> from, size_t rows, size_t columns,
                size_t element, Stores stores);

}  // namespace tensorferry
