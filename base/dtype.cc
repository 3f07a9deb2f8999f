#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "absl/strings/str_join.h"

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

struct DTypeInfo {
  std::string_view name;
  size_t size;
};

// In the order of DType.
constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1},           {"int8", 1},
    {"int16", 2},          {"int32", 4},
    {"int64", 8},          {"uint8", 1},
    {"uint16", 2},         {"uint32", 4},
    {"uint64", 8},         {"float16", 2},
    {"bfloat16", 2},       {"float32", 4},
    {"float64", 8},        {"float128", 16},
    {"complex32", 4},      {"complex64", 8},
    {"complex128", 16},    {"complex256", 32},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1},
});
static_assert(kDTypes.size() == static_cast<size_t>(DType::kFloat4E2M1FNx2) + 1);

DTypeInfo InfoOf(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < kDTypes.size() ? kDTypes[index] : DTypeInfo{"unknown", 0};
}

}  // namespace

size_t SizeOf(DType dtype) { return InfoOf(dtype).size; }

std::string_view NameOf(DType dtype) { return InfoOf(dtype).name; }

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
