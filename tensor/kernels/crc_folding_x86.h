// CRC folding with VPCLMULQDQ, which Highway offers only in a target that targets.h turns off.
#pragma once

#ifdef __x86_64__

#include <immintrin.h>

#include "tensor/cache_hints.h"
#include "tensor/kernels/crc_folding.h"

namespace tensorferry {

inline bool HasWideCarrylessMultiply() { return __builtin_cpu_supports("vpclmulqdq"); }

// As FoldForCrc64, with the two factors that move 16 bytes on by one FoldedBytes.
// NOLINTBEGIN(portability-simd-intrinsics)
__attribute__((target("avx2,vpclmulqdq"), noinline)) inline size_t FoldWideVectors(
    std::span<const std::byte> bytes, uint64_t crc, const uint64_t* two_factors,
    FoldedBytes& folded) {
  constexpr size_t kStep = sizeof(FoldedBytes);
  constexpr size_t kVectors = kStep / sizeof(__m256i);
  constexpr size_t kAhead = 4096;
  const __m256i factors =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(two_factors)));
  __m256i sums[kVectors];
  for (size_t i = 0; i < kVectors; ++i)
    sums[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes.data()) + i);
  sums[0] ^= _mm256_set_epi64x(0, 0, 0, static_cast<int64_t>(~crc));
  size_t done = kStep;
  for (; bytes.size() - done >= kStep; done += kStep) {
    const std::byte* const next = bytes.data() + done;
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) {
      if (i % 2 == 0) PrefetchLine(next + i * sizeof(__m256i) + kAhead);
      sums[i] = _mm256_clmulepi64_epi128(sums[i], factors, 0x00) ^
                _mm256_clmulepi64_epi128(sums[i], factors, 0x11) ^
                _mm256_loadu_si256(reinterpret_cast<const __m256i*>(next) + i);
    }
  }
  for (size_t i = 0; i < kVectors; ++i)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(folded.data()) + i, sums[i]);
  return done;
}
// NOLINTEND(portability-simd-intrinsics)

}  // namespace tensorferry

#endif
