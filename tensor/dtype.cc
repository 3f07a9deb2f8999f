#include "tensor/dtype.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_join.h"

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

absl::StatusOr<DType> ParseDType(std::string_view name) {
  for (size_t i = 0; i < internal::kDTypes.size(); ++i) {
    if (internal::kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return Invalid(Quoted(name), " is not a dtype, such as float32, bfloat16 or int64");
}

std::string DescribeTensor(DType dtype, const Dims& shape) {
  return absl::StrCat(Absl(NameOf(dtype)), "[", absl::StrJoin(shape, ","), "]");
}

absl::StatusOr<uint64_t> CheckedByteSize(uint64_t element_size, const Dims& shape) {
  if (shape.size() > kMaxRank) {
    return Invalid("the shape has ", shape.size(), " dimensions; the limit is ", kMaxRank);
  }
  auto size = static_cast<int64_t>(element_size);
  bool overflow = false;
  for (int64_t extent : shape) {
    if (extent < 0) return Invalid("the shape [", absl::StrJoin(shape, ","), "] is negative");
    overflow |= __builtin_mul_overflow(size, extent, &size);
  }
  if (overflow && std::find(shape.begin(), shape.end(), 0) == shape.end()) {
    return Invalid("the shape [", absl::StrJoin(shape, ","), "] is too large");
  }
  return static_cast<uint64_t>(size);
}

}  // namespace tensorferry
