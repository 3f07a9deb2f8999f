// Arithmetic on single elements. The host's loops and the GPU's kernel both use this.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tensor/float_formats.h"

namespace tensorferry {

struct BFloat16 {
  FERRY_ON_HOST_AND_GPU explicit BFloat16(float value) : bits(NarrowToBFloat16(value)) {}
  FERRY_ON_HOST_AND_GPU explicit operator float() const { return FloatOf(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct Float16 {
  FERRY_ON_HOST_AND_GPU explicit Float16(float value) : bits(Narrow(value, Float16Format())) {}
  FERRY_ON_HOST_AND_GPU explicit operator float() const { return Widen(bits, Float16Format()); }

  uint16_t bits;
};

// Any of the float8 dtypes. A type for each would triple the size of the GPU's kernel.
struct Float8 {
  FERRY_ON_HOST_AND_GPU explicit Float8(uint8_t byte) : bits(byte) {}

  uint8_t bits;
};

// A sender's true may be any byte but 0, which C++'s bool must not hold.
struct Bool {
  uint8_t byte;
};

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// Calls `use` with a value of the element type, if `dtype` is a DType from bool to float64.
template <typename Use>
FERRY_ON_HOST_AND_GPU bool WithElementType(uint32_t dtype, Use use) {
  // clang-format off
  switch (dtype) {
    case 0: return use(Bool{}), true;
    case 1: return use(int8_t{}), true;
    case 2: return use(int16_t{}), true;
    case 3: return use(int32_t{}), true;
    case 4: return use(int64_t{}), true;
    case 5: return use(uint8_t{}), true;
    case 6: return use(uint16_t{}), true;
    case 7: return use(uint32_t{}), true;
    case 8: return use(uint64_t{}), true;
    case 9: return use(Float16(0)), true;
    case 10: return use(BFloat16(0)), true;
    case 11: return use(float{}), true;
    case 12: return use(double{}), true;
    default: return false;
  }
  // clang-format on
}

// The same for the dtypes that CastFloat takes.
template <typename Use>
FERRY_ON_HOST_AND_GPU void WithFloatType(uint32_t dtype, Use use) {
  // clang-format off
  switch (dtype) {
    case 9: return use(Float16(0));
    case 10: return use(BFloat16(0));
    case 11: return use(float{});
    case 12: return use(double{});
    default: return use(Float8(0));
  }
  // clang-format on
}

// Floats round to nearest, ties to even; to 16 bits by way of float32. Integers wrap.
// A float that an integer cannot hold gives the nearest that it can, and NaN gives 0.
template <typename To, typename From>
FERRY_ON_HOST_AND_GPU To CastElement(From value) {
  if constexpr (std::is_same_v<From, Bool>) {
    return CastElement<To>(value.byte != 0 ? 1 : 0);
  } else if constexpr (std::is_same_v<From, To>) {
    return value;
  } else if constexpr (kIsHalf<From>) {
    const auto wide = static_cast<float>(value);
    if constexpr (kIsHalf<To>) {
      return To(wide);
    } else {
      return CastElement<To>(wide);
    }
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, BFloat16>) {
    BFloat16 narrow(value);
    if (narrow.bits == kBFloat16NaN) narrow.bits = kBFloat16NaNFromFloat32;
    return narrow;
  } else if constexpr (std::is_same_v<To, Bool>) {
    return Bool{value != 0};
  } else if constexpr (kIsHalf<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    constexpr To kMax = UINT64_MAX >> (64 - 8 * sizeof(To) + std::is_signed_v<To>);
    constexpr To kMin = static_cast<To>(~kMax);
    if (value >= static_cast<From>(kMax)) return kMax;
    if (value > static_cast<From>(kMin)) return static_cast<To>(value);
    return value < 0 ? kMin : 0;
  } else {
    return static_cast<To>(value);
  }
}

// CastElement between two different float dtypes, float8 included.
template <typename To, typename From>
FERRY_ON_HOST_AND_GPU To CastFloat(From value, uint32_t from_dtype, uint32_t to_dtype) {
  if constexpr (std::is_same_v<From, Float8> || std::is_same_v<To, Float8>) {
    float wide = 0;
    if constexpr (std::is_same_v<From, Float8>) {
      wide = WidenFloat8(value.bits, from_dtype);
    } else {
      wide = static_cast<float>(value);
    }
    if constexpr (std::is_same_v<To, Float8>) {
      return Float8(NarrowToFloat8(wide, to_dtype));
    } else {
      return To(wide);
    }
  } else {
    return CastElement<To>(value);
  }
}

// Integers wrap, and bools add as `or`.
template <typename T>
FERRY_ON_HOST_AND_GPU T AddElements(T a, T b) {
  if constexpr (std::is_same_v<T, Bool>) {
    return Bool{(a.byte | b.byte) != 0};
  } else if constexpr (kIsHalf<T>) {
    return T(static_cast<float>(a) + static_cast<float>(b));
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  } else {
    return a + b;
  }
}

// Describes a sum or a cast of contiguous elements, on one device.
struct Elementwise {
  const void* a;
  const void* b;  // Null for a cast.
  void* out;
  uint64_t count;
  uint32_t dtype;
  uint32_t out_dtype;
  bool b_is_scalar;
};

}  // namespace tensorferry
