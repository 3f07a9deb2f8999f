#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tensorferry {

// A memcpy that writes past the caches. An ordinary store first reads the line that it replaces,
// which is wasted on memory that would not stay cached anyway. Call EndStreaming after the last.
inline void StreamingCopy(std::byte* to, const std::byte* from, size_t size) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kCacheLine = 64;
  if (size >= kCacheLine) {
    done = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
    std::memcpy(to, from, done);
  }
  for (; size - done >= kCacheLine; done += kCacheLine) {
    auto* line = reinterpret_cast<__m128i*>(to + done);
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) _mm_stream_si128(line + i, _mm_loadu_si128(source + i));
  }
#endif
  std::memcpy(to + done, from + done, size - done);
}

// Such stores are not ordered with the others, and so not by a lock either.
inline void EndStreaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace tensorferry
