// The narrow floats, and their conversions from and to float32, one value at a time. The bits are
// those of PyTorch on x86-64, NaNs included. kernels/float_cast.cc does the same with vectors.
#pragma once

#include <cstdint>
#include <cstring>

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

inline constexpr uint32_t kFloatSign = 0x80000000;
inline constexpr uint32_t kFloatInfinity = 0x7f800000;
inline constexpr uint32_t kFloatQuiet = 0x400000;
// What the NaN of a format with only one widens to.
inline constexpr uint32_t kFloatLoneNaN = 0x7f800001;

// A sign, an exponent and a mantissa. A size is a value's bits without the sign.
struct FloatFormat {
  // 2 to that power, as a float32's bits.
  FERRY_ON_HOST_AND_GPU static constexpr uint32_t Power(int exponent) {
    return static_cast<uint32_t>(127 + exponent) << 23;
  }
  FERRY_ON_HOST_AND_GPU constexpr uint32_t sign() const { return 1U << (width - 1); }
  FERRY_ON_HOST_AND_GPU constexpr int dropped_bits() const { return 23 - mantissa_bits; }
  FERRY_ON_HOST_AND_GPU constexpr uint32_t rebias() const { return Power(-bias); }
  FERRY_ON_HOST_AND_GPU constexpr uint32_t least_normal() const { return Power(1 - bias); }
  FERRY_ON_HOST_AND_GPU constexpr uint32_t least_step() const {
    return Power(1 - bias - mantissa_bits);
  }
  // This float32's last bit is worth the least step, so adding it rounds a subnormal.
  FERRY_ON_HOST_AND_GPU constexpr uint32_t rounder() const { return least_step() + (23U << 23); }
  // Whether the bits of a negative zero are the only NaN instead.
  FERRY_ON_HOST_AND_GPU constexpr bool has_lone_nan() const { return nan == sign(); }

  int width;
  int mantissa_bits;
  int bias;
  uint32_t largest;   // The size of the largest finite value.
  uint32_t overflow;  // What a larger one narrows to.
  uint32_t nan;       // What a NaN narrows to, with as much of its payload as fits.
};

FERRY_ON_HOST_AND_GPU constexpr FloatFormat Float16Format() {
  return {16, 10, 15, 0x7bff, 0x7c00, 0x7e00};
}

// The DTypes from float8_e4m3fn to float8_e5m2fnuz. The one after them has only an exponent.
inline constexpr uint32_t kFirstFloat8 = 18;
inline constexpr uint32_t kExponentOnlyFloat8 = 22;
FERRY_ON_HOST_AND_GPU constexpr FloatFormat Float8Format(uint32_t dtype) {
  // clang-format off
  switch (dtype - kFirstFloat8) {
    case 0: return {8, 3, 7, 0x7e, 0x7e, 0x7f};
    case 1: return {8, 3, 8, 0x7f, 0x80, 0x80};
    case 2: return {8, 2, 15, 0x7b, 0x7c, 0x7f};
    default: return {8, 2, 16, 0x7f, 0x80, 0x80};
  }
  // clang-format on
}

// Drops the low bits: to nearest, ties to even.
FERRY_ON_HOST_AND_GPU inline uint32_t RoundOff(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

FERRY_ON_HOST_AND_GPU inline uint32_t Narrow(float value, FloatFormat format) {
  const uint32_t size = BitsOf(value) & ~kFloatSign;
  const uint32_t normal = RoundOff(size - format.rebias(), format.dropped_bits());
  const uint32_t subnormal = BitsOf(FloatOf(size) + FloatOf(format.rounder())) - format.rounder();
  uint32_t narrow = size < format.least_normal() ? subnormal : normal;
  narrow = narrow < format.overflow ? narrow : format.overflow;
  if (format.has_lone_nan()) {
    if (narrow == 0) return 0;
  } else if (size > kFloatInfinity) {
    narrow = format.nan | (size - kFloatInfinity) >> format.dropped_bits();
  }
  return narrow | (BitsOf(value) & kFloatSign) >> (32 - format.width);
}

FERRY_ON_HOST_AND_GPU inline float Widen(uint32_t bits, FloatFormat format) {
  if (format.has_lone_nan() && bits == format.nan) return FloatOf(kFloatLoneNaN);
  const uint32_t size = bits & (format.sign() - 1);
  uint32_t wide = size << format.dropped_bits();
  if (size > format.largest) {
    wide |= kFloatInfinity | (size > format.overflow ? kFloatQuiet : 0);
  } else if (size >> format.mantissa_bits == 0) {
    wide = BitsOf(static_cast<float>(size) * FloatOf(format.least_step()));
  } else {
    wide += format.rebias();
  }
  return FloatOf(wide | (bits & format.sign()) << (32 - format.width));
}

// PyTorch has a loop of its own from float32, which gives another NaN.
inline constexpr uint32_t kBFloat16NaN = 0x7fc0;
inline constexpr uint32_t kBFloat16NaNFromFloat32 = 0xffff;

FERRY_ON_HOST_AND_GPU inline uint32_t NarrowToBFloat16(float value) {
  const uint32_t bits = BitsOf(value);
  return (bits & ~kFloatSign) > kFloatInfinity ? kBFloat16NaN : RoundOff(bits, 16);
}

// Without a mantissa, ties round up. The least value is 2^-127, which is a subnormal float32, so
// the tie between it and the next is here.
inline constexpr uint32_t kLeastExponentTie = 0x600000;

FERRY_ON_HOST_AND_GPU inline uint32_t NarrowToFloat8(float value, uint32_t dtype) {
  if (dtype != kExponentOnlyFloat8) return Narrow(value, Float8Format(dtype));
  const uint32_t size = BitsOf(value) & ~kFloatSign;
  if (size < kLeastExponentTie) return 0;
  return size >= kFloatInfinity ? 0xff : (size + (1U << 22)) >> 23;
}

FERRY_ON_HOST_AND_GPU inline float WidenFloat8(uint32_t bits, uint32_t dtype) {
  if (dtype != kExponentOnlyFloat8) return Widen(bits, Float8Format(dtype));
  return FloatOf(bits == 0 ? 1U << 22 : bits == 0xff ? kFloatLoneNaN : bits << 23);
}

}  // namespace tensorferry
