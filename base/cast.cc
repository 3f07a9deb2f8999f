#include "base/cast.h"

#include <bit>
#include <cmath>
#include <cstdint>

namespace tensorferry {
namespace {

uint32_t BitsOf(float value) { return std::bit_cast<uint32_t>(value); }
float FloatOf(uint32_t bits) { return std::bit_cast<float>(bits); }

// Neither has a branch that the compiler cannot turn into a vector select.

struct BFloat16 {
  explicit BFloat16(float value) {
    const uint32_t all = BitsOf(value);
    const uint32_t rounded = all + 0x7fff + ((all >> 16) & 1);
    bits = (std::isnan(value) ? all | 0x400000 : rounded) >> 16;
  }
  explicit operator float() const { return FloatOf(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct Float16 {
  static constexpr uint32_t kInfinity = 0x7c00;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  explicit Float16(float value) {
    const uint32_t size = BitsOf(value) & 0x7fffffff;
    const uint32_t normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    // Beside 0.5, a float's last place is float16's smallest step, so the addition rounds.
    const uint32_t subnormal = BitsOf(FloatOf(size) + 0.5F) - BitsOf(0.5F);
    const uint32_t beyond = size > BitsOf(INFINITY) ? kInfinity | 0x200 : kInfinity;
    const uint32_t finite = size < BitsOf(0x1p-14F) ? subnormal : normal;
    bits = ((BitsOf(value) >> 16) & 0x8000) | (size >= BitsOf(0x1p16F) ? beyond : finite);
  }
  explicit operator float() const {
    const uint32_t size = bits & 0x7fffU;
    const uint32_t normal = (size << 13) + (size >= kInfinity ? 2 * kRebias : kRebias);
    const uint32_t subnormal = BitsOf(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F);
    return FloatOf(((bits & 0x8000U) << 16) | (size < 0x400 ? subnormal : normal));
  }

  uint16_t bits;
};

// Calls `use` with a value of the element type, if it is one of the four.
template <typename Use>
bool WithType(DType dtype, Use use) {
  if (dtype == DType::kFloat16) return use(Float16(0)), true;
  if (dtype == DType::kBFloat16) return use(BFloat16(0)), true;
  if (dtype == DType::kFloat32) return use(float{}), true;
  if (dtype == DType::kFloat64) return use(double{}), true;
  return false;
}

}  // namespace

bool CanCast(DType from, DType to) {
  return WithType(from, [](auto) {}) && WithType(to, [](auto) {});
}

void Cast(DType from, const void* source, DType to, void* destination, size_t count) {
  WithType(from, [&]<typename From>(From) {
    WithType(to, [&]<typename To>(To) {
      const auto* in = static_cast<const From*>(source);
      auto* out = static_cast<To*>(destination);
      for (size_t i = 0; i < count; ++i) out[i] = static_cast<To>(static_cast<float>(in[i]));
    });
  });
}

}  // namespace tensorferry
