// The `descr` of a .npy header, in every spelling that numpy.dtype takes on 64-bit Linux.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"

#include "formats/python_literal.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

struct NumpyDType {
  uint64_t size = 0;
  std::optional<DType> dtype = std::nullopt;  // Unset unless it is one number.
  bool big_endian = false;
  uint64_t character_size = 0;  // Of text or bytes whose length is still to be given.
};

absl::StatusOr<NumpyDType> ParseNumpyDType(const PythonValue& descr);

// Nothing unless `value` is a tuple or list of whole numbers from 0 up.
std::optional<Dims> ShapeFrom(const PythonValue& value);

}  // namespace tensorferry
