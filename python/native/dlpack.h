// DLPack's names for our dtypes.
#pragma once

#include <array>

#include "python/native/types.h"
#include "tensorferry/tensor.h"

namespace tensorferry::python {

using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype Dl(Code code, uint8_t bits, uint16_t lanes = 1) {
  return {static_cast<uint8_t>(code), bits, lanes};
}

// In the order of DType. DLPack has no name for NumPy's long double.
inline constexpr auto kDlpackTypes = std::to_array<nb::dlpack::dtype>({
    Dl(Code::Bool, 8),           Dl(Code::Int, 8),
    Dl(Code::Int, 16),           Dl(Code::Int, 32),
    Dl(Code::Int, 64),           Dl(Code::UInt, 8),
    Dl(Code::UInt, 16),          Dl(Code::UInt, 32),
    Dl(Code::UInt, 64),          Dl(Code::Float, 16),
    Dl(Code::Bfloat, 16),        Dl(Code::Float, 32),
    Dl(Code::Float, 64),         {},
    Dl(Code::Complex, 32),       Dl(Code::Complex, 64),
    Dl(Code::Complex, 128),      {},
    Dl(Code::Float8_E4M3FN, 8),  Dl(Code::Float8_E4M3FNUZ, 8),
    Dl(Code::Float8_E5M2, 8),    Dl(Code::Float8_E5M2FNUZ, 8),
    Dl(Code::Float8_E8M0FNU, 8), Dl(Code::Float4_E2M1FN, 4, 2),
});
static_assert(kDlpackTypes.size() == static_cast<size_t>(DType::kFloat4E2M1FNx2) + 1);

constexpr nb::dlpack::dtype DlpackTypeOf(DType dtype) {
  return kDlpackTypes[static_cast<size_t>(dtype)];
}

}  // namespace tensorferry::python
