// Arithmetic on single elements. The host's loops and the GPU's kernel both use this.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tensor/strided_index.h"

namespace tensorferry {

template <typename To, typename From>
FERRY_ON_HOST_AND_GPU To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

FERRY_ON_HOST_AND_GPU inline uint32_t BitsOf(float value) { return BitCast<uint32_t>(value); }
FERRY_ON_HOST_AND_GPU inline float FloatOf(uint32_t bits) { return BitCast<float>(bits); }

inline constexpr uint32_t kFloatInfinity = 0x7f800000;

// The conversions of both 16-bit floats avoid branches that the compiler could not vectorize.

struct BFloat16 {
  FERRY_ON_HOST_AND_GPU explicit BFloat16(float value) {
    const uint32_t all = BitsOf(value);
    const uint32_t rounded = all + 0x7fff + ((all >> 16) & 1);
    bits = ((all & 0x7fffffff) > kFloatInfinity ? all | 0x400000 : rounded) >> 16;
  }
  FERRY_ON_HOST_AND_GPU explicit operator float() const { return FloatOf(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct Float16 {
  static constexpr uint32_t kInfinity = 0x7c00;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  FERRY_ON_HOST_AND_GPU explicit Float16(float value) {
    const uint32_t size = BitsOf(value) & 0x7fffffff;
    const uint32_t normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    // At 0.5, a float's last bit is worth float16's smallest step, so this addition rounds.
    const uint32_t subnormal = BitsOf(FloatOf(size) + 0.5F) - BitsOf(0.5F);
    const uint32_t beyond = size > kFloatInfinity ? kInfinity | 0x200 : kInfinity;
    const uint32_t finite = size < BitsOf(0x1p-14F) ? subnormal : normal;
    bits = ((BitsOf(value) >> 16) & 0x8000) | (size >= BitsOf(0x1p16F) ? beyond : finite);
  }
  FERRY_ON_HOST_AND_GPU explicit operator float() const {
    const uint32_t size = bits & 0x7fffU;
    const uint32_t normal = (size << 13) + (size >= kInfinity ? 2 * kRebias : kRebias);
    const uint32_t subnormal = BitsOf(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F);
    return FloatOf(((bits & 0x8000U) << 16) | (size < 0x400 ? subnormal : normal));
  }

  uint16_t bits;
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

// Floats round to nearest, ties to even; to 16 bits by way of float32, as in PyTorch. Integers
// wrap. A float that an integer cannot hold gives the nearest that it can, and NaN gives 0.
template <typename To, typename From>
FERRY_ON_HOST_AND_GPU To CastElement(From value) {
  if constexpr (std::is_same_v<From, Bool>) {
    return CastElement<To>(value.byte != 0 ? 1 : 0);
  } else if constexpr (kIsHalf<From>) {
    return CastElement<To>(static_cast<float>(value));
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
