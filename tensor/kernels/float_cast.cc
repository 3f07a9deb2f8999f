// Each dtype has one loop to float32 and one from it, and a cast runs them on a block at a time.
// They follow float_formats.h, since most of Highway's own conversions round differently.
#include "tensor/kernels/float_cast.h"

#include "tensor/float_formats.h"
#include "tensor/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/kernels/float_cast.cc"
#include <hwy/foreach_target.h>

#include "tensor/kernels/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
namespace {

static_assert(static_cast<uint32_t>(DType::kFloat8E4M3FN) == kFirstFloat8 &&
              static_cast<uint32_t>(DType::kFloat8E8M0FNU) == kExponentOnlyFloat8);

constexpr size_t kBlock = 256;  // Elements.

constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::RebindToSigned<decltype(kWords)> kInts;
constexpr hn::RebindToFloat<decltype(kWords)> kFloats;
using Words = hn::Vec<decltype(kWords)>;

HWY_INLINE Words All(uint32_t word) { return hn::Set(kWords, word); }
HWY_INLINE auto AsFloats(Words bits) { return hn::BitCast(kFloats, bits); }
HWY_INLINE Words SizeOfFloat(Words bits) { return hn::And(bits, All(~kFloatSign)); }

// For numbers below 2^31. Most processors compare only signed ones.
HWY_INLINE auto Below(Words a, Words b) {
  return hn::RebindMask(kWords, hn::Lt(hn::BitCast(kInts, a), hn::BitCast(kInts, b)));
}

template <int kDropped>
HWY_INLINE Words RoundOff(Words bits) {
  const Words odd = hn::And(hn::ShiftRight<kDropped>(bits), All(1));
  return hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, All((1U << (kDropped - 1)) - 1)), odd));
}

// A codec converts lanes between a dtype's bits and float32's.

// One whose arithmetic has the dtype's bits in whole words.
template <typename Arithmetic>
struct InWords {
  using Stored = typename Arithmetic::Stored;
  static constexpr hn::Rebind<Stored, decltype(kWords)> kStored{};

  static HWY_INLINE auto Narrow(Words bits) {
    return hn::TruncateTo(kStored, Arithmetic::Narrow(bits));
  }
  static HWY_INLINE Words Widen(hn::Vec<decltype(kStored)> stored) {
    return Arithmetic::Widen(hn::PromoteTo(kWords, stored));
  }
};

template <FloatFormat kFormat>
struct FormatArithmetic {
  using Stored = hwy::UnsignedFromSize<kFormat.width / 8>;
  static constexpr int kDropped = kFormat.dropped_bits();

  static HWY_INLINE Words Narrow(Words bits) {
    const Words size = SizeOfFloat(bits);
    const Words normal = RoundOff<kDropped>(hn::Sub(size, All(kFormat.rebias())));
    const Words rounder = All(kFormat.rounder());
    const Words subnormal =
        hn::Sub(hn::BitCast(kWords, hn::Add(AsFloats(size), AsFloats(rounder))), rounder);
    Words narrow = hn::IfThenElse(Below(size, All(kFormat.least_normal())), subnormal, normal);
    narrow = hn::Min(narrow, All(kFormat.overflow));
    const Words sign = hn::ShiftRight<32 - kFormat.width>(hn::Xor(bits, size));
    if constexpr (kFormat.has_lone_nan()) {
      return hn::IfThenZeroElse(hn::Eq(narrow, All(0)), hn::Or(narrow, sign));
    } else {
      const Words payload = hn::ShiftRight<kDropped>(hn::Sub(size, All(kFloatInfinity)));
      const Words nan = hn::Or(All(kFormat.nan), payload);
      return hn::Or(hn::IfThenElse(Below(All(kFloatInfinity), size), nan, narrow), sign);
    }
  }

  static HWY_INLINE Words Widen(Words bits) {
    const Words size = hn::And(bits, All(kFormat.sign() - 1));
    const Words shifted = hn::ShiftLeft<kDropped>(size);
    const auto subnormal = hn::Mul(hn::ConvertTo(kFloats, hn::BitCast(kInts, size)),
                                   AsFloats(All(kFormat.least_step())));
    const Words finite =
        hn::IfThenElse(Below(size, All(1U << kFormat.mantissa_bits)),
                       hn::BitCast(kWords, subnormal), hn::Add(shifted, All(kFormat.rebias())));
    const Words sign = hn::ShiftLeft<32 - kFormat.width>(hn::Xor(bits, size));
    if constexpr (kFormat.has_lone_nan()) {
      return hn::IfThenElse(hn::Eq(bits, All(kFormat.nan)), All(kFloatLoneNaN),
                            hn::Or(finite, sign));
    } else {
      const Words quiet = hn::IfThenElseZero(Below(All(kFormat.overflow), size), All(kFloatQuiet));
      const Words beyond = hn::Or3(shifted, All(kFloatInfinity), quiet);
      return hn::Or(hn::IfThenElse(Below(All(kFormat.largest), size), beyond, finite), sign);
    }
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
// Here Highway has the processor's instructions, which give the same bits twice as fast.
struct Float16Codec {
  using Stored = uint16_t;
  static constexpr hn::Rebind<hwy::float16_t, decltype(kWords)> kHalves{};
  static constexpr hn::Rebind<Stored, decltype(kWords)> kStored{};

  static HWY_INLINE auto Narrow(Words bits) {
    return hn::BitCast(kStored, hn::DemoteTo(kHalves, AsFloats(bits)));
  }
  static HWY_INLINE Words Widen(hn::Vec<decltype(kStored)> stored) {
    return hn::BitCast(kWords, hn::PromoteTo(kFloats, hn::BitCast(kHalves, stored)));
  }
};
#else
using Float16Codec = InWords<FormatArithmetic<Float16Format()>>;
#endif

template <DType kDType>
using Float8Codec = InWords<FormatArithmetic<Float8Format(static_cast<uint32_t>(kDType))>>;

template <uint32_t kNaN>
struct BFloat16Arithmetic {
  using Stored = uint16_t;

  static HWY_INLINE Words Narrow(Words bits) {
    return hn::IfThenElse(Below(All(kFloatInfinity), SizeOfFloat(bits)), All(kNaN),
                          RoundOff<16>(bits));
  }
  static HWY_INLINE Words Widen(Words bits) { return hn::ShiftLeft<16>(bits); }
};

struct ExponentArithmetic {
  using Stored = uint8_t;

  static HWY_INLINE Words Narrow(Words bits) {
    const Words size = hn::Min(SizeOfFloat(bits), All(kFloatInfinity));
    return hn::IfThenZeroElse(Below(size, All(kLeastExponentTie)),
                              hn::ShiftRight<23>(hn::Add(size, All(1U << 22))));
  }
  static HWY_INLINE Words Widen(Words bits) {
    return hn::IfThenElse(hn::Eq(bits, All(0xff)), All(kFloatLoneNaN),
                          hn::Max(hn::ShiftLeft<23>(bits), All(1U << 22)));
  }
};

// Converts a whole block, and meanwhile prefetches as many bytes from `ahead` on.
using Loop = void (*)(std::byte* to, const std::byte* from, const std::byte* ahead);

template <typename Codec>
void WidenBlock(std::byte* to, const std::byte* from, const std::byte* ahead) {
  using Stored = typename Codec::Stored;
  for (size_t i = 0; i < kBlock; i += hn::Lanes(kWords)) {
    PrefetchLine(ahead + i * sizeof(Stored));
    const Words bits = Codec::Widen(LoadBytes(Codec::kStored, from + i * sizeof(Stored)));
    StoreBytes(bits, kWords, to + i * sizeof(float));
  }
}

template <typename Codec>
void NarrowBlock(std::byte* to, const std::byte* from, const std::byte* ahead) {
  using Stored = typename Codec::Stored;
  for (size_t i = 0; i < kBlock; i += hn::Lanes(kWords)) {
    PrefetchLine(ahead + i * sizeof(float));
    const Words bits = LoadBytes(kWords, from + i * sizeof(float));
    StoreBytes(Codec::Narrow(bits), Codec::kStored, to + i * sizeof(Stored));
  }
}

// The compiler vectorizes this one.
template <typename To, typename From>
void ConvertBlock(std::byte* HWY_RESTRICT to, const std::byte* HWY_RESTRICT from,
                  const std::byte* ahead) {
  Prefetch({ahead, kBlock * sizeof(From)});
  for (size_t i = 0; i < kBlock; ++i) {
    From value = 0;
    std::memcpy(&value, from + i * sizeof(From), sizeof(From));
    const auto cast = static_cast<To>(value);
    std::memcpy(to + i * sizeof(To), &cast, sizeof(To));
  }
}

struct Loops {
  Loop widen = nullptr;
  Loop narrow = nullptr;
};

template <typename Codec>
constexpr Loops kLoops{WidenBlock<Codec>, NarrowBlock<Codec>};

// float32 has none.
Loops LoopsOf(DType dtype, DType source) {
  switch (dtype) {
    case DType::kFloat16:
      return kLoops<Float16Codec>;
    case DType::kBFloat16:
      return source == DType::kFloat32
                 ? kLoops<InWords<BFloat16Arithmetic<kBFloat16NaNFromFloat32>>>
                 : kLoops<InWords<BFloat16Arithmetic<kBFloat16NaN>>>;
    case DType::kFloat64:
      return {ConvertBlock<float, double>, ConvertBlock<double, float>};
    case DType::kFloat8E4M3FN:
      return kLoops<Float8Codec<DType::kFloat8E4M3FN>>;
    case DType::kFloat8E4M3FNUZ:
      return kLoops<Float8Codec<DType::kFloat8E4M3FNUZ>>;
    case DType::kFloat8E5M2:
      return kLoops<Float8Codec<DType::kFloat8E5M2>>;
    case DType::kFloat8E5M2FNUZ:
      return kLoops<Float8Codec<DType::kFloat8E5M2FNUZ>>;
    case DType::kFloat8E8M0FNU:
      return kLoops<InWords<ExponentArithmetic>>;
    default:
      return {};
  }
}

}  // namespace

void CastBlocks(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype,
                size_t count, Stores stores) {
  constexpr size_t kAhead = 4096;
  const Loop widen = LoopsOf(from_dtype, from_dtype).widen;
  const Loop narrow = LoopsOf(to_dtype, from_dtype).narrow;
  const size_t from_size = SizeOf(from_dtype);
  const size_t to_size = SizeOf(to_dtype);
  alignas(kCacheLineBytes) std::byte wide[kBlock * sizeof(float)];
  alignas(kCacheLineBytes) std::byte padded[kBlock * sizeof(double)];
  alignas(kCacheLineBytes) std::byte result[kBlock * sizeof(double)];
  const auto convert = [&](std::byte* out, const std::byte* in) {
    if (widen == nullptr) return narrow(out, in, from + kAhead);
    if (narrow == nullptr) return widen(out, in, from + kAhead);
    widen(wide, in, from + kAhead);
    narrow(out, wide, wide);
  };

  while (count > 0) {
    size_t part = std::min(count, kBlock);
    // A short first block lets the others stream whole lines.
    if (stores == Stores::kStreaming && BytesToNextLine(to) >= to_size) {
      part = std::min(part, BytesToNextLine(to) / to_size);
    }
    const std::byte* in = from;
    if (count < kBlock) {
      std::memcpy(padded, from, count * from_size);
      std::memset(padded + count * from_size, 0, (kBlock - count) * from_size);
      in = padded;
    }
    if (stores == Stores::kStreaming) {
      convert(result, in);
      CopyLines<Stores::kStreaming>(to, result, part * to_size);
    } else if (part < kBlock) {
      convert(result, in);
      std::memcpy(to, result, part * to_size);
    } else {
      convert(to, in);
    }
    to += part * to_size;
    from += part * from_size;
    count -= part;
  }
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(CastBlocks);

void CastFloats(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype,
                size_t count, Stores stores) {
  HWY_DYNAMIC_DISPATCH(CastBlocks)(to, to_dtype, from, from_dtype, count, stores);
}

}  // namespace tensorferry
#endif
