// A CRC is the remainder of the message, taken as a polynomial. So 16 bytes may be replaced by
// their product with the remainder of x^n, added to the 16 bytes that lie n bits later.
#include "tensor/kernels/crc_folding.h"

#include "tensor/kernels/crc_folding_x86.h"
#include "tensor/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/kernels/crc_folding.cc"
#include <hwy/foreach_target.h>

#include "tensor/kernels/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

size_t FoldVectors(std::span<const std::byte> /*bytes*/, uint64_t /*crc*/,
                   FoldedBytes& /*folded*/) {
  return 0;
}

#else

// The remainder of x^power. As in the message, the lowest bit is the highest coefficient.
constexpr uint64_t RemainderOf(size_t power) {
  constexpr uint64_t kPolynomial = 0xc96c5795d7870f42;
  uint64_t remainder = uint64_t{1} << 63;
  for (size_t i = 0; i < power; ++i) remainder = remainder >> 1 ^ (remainder & 1) * kPolynomial;
  return remainder;
}

size_t FoldVectors(std::span<const std::byte> bytes, uint64_t crc, FoldedBytes& folded) {
  constexpr size_t kStep = sizeof(FoldedBytes);
  constexpr size_t kAhead = 4096;
  const hn::CappedTag<uint64_t, 2> d;
  constexpr size_t kVector = hn::MaxLanes(d) * sizeof(uint64_t);
  // In this order of bits, a carry-less product comes out multiplied by x once more.
  alignas(16) static constexpr uint64_t kFactors[] = {RemainderOf(8 * kStep + 63),
                                                      RemainderOf(8 * kStep - 1)};
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if (HasWideCarrylessMultiply()) return FoldWideVectors(bytes, crc, kFactors, folded);
#endif
  const auto factors = hn::LoadDup128(d, kFactors);

  hn::Vec<decltype(d)> sums[kStep / kVector];
  for (size_t i = 0; i < kStep / kVector; ++i) sums[i] = LoadBytes(d, &bytes[i * kVector]);
  sums[0] = hn::Xor(sums[0], hn::IfThenElseZero(hn::FirstN(d, 1), hn::Set(d, ~crc)));
  size_t done = kStep;
  for (; bytes.size() - done >= kStep; done += kStep) {
    const std::byte* const next = bytes.data() + done;
#pragma GCC unroll 16
    for (size_t i = 0; i < kStep / kVector; ++i) {
      if (i * kVector % kCacheLineBytes == 0) PrefetchLine(next + i * kVector + kAhead);
      sums[i] = hn::Xor3(hn::CLMulLower(sums[i], factors), hn::CLMulUpper(sums[i], factors),
                         LoadBytes(d, next + i * kVector));
    }
  }
  for (size_t i = 0; i < kStep / kVector; ++i) StoreBytes(sums[i], d, &folded[i * kVector]);
  return done;
}

#endif

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(FoldVectors);

size_t FoldForCrc64(std::span<const std::byte> bytes, uint64_t crc, FoldedBytes& folded) {
  return HWY_DYNAMIC_DISPATCH(FoldVectors)(bytes, crc, folded);
}

}  // namespace tensorferry
#endif
