// Tells the processor's caches what a large or scattered copy is about to do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tensorferry {

inline constexpr size_t kCacheLineBytes = 64;
// How many bytes ahead of a copy to prefetch.
inline constexpr uint64_t kPrefetchDistance = 16'000;

// Loads the start of a run that is about to be copied. The hardware prefetcher follows only
// adjacent bytes, so this about doubles the speed of short runs. In a run of a page or more the
// hardware does the rest, and further hints would slow the copy down.
inline void Prefetch(std::span<const std::byte> run) {
  constexpr size_t kPage = 4096;
  const size_t length = run.size() < kPage ? run.size() : 2 * kCacheLineBytes;
  for (size_t at = 0; at < length; at += kCacheLineBytes) {
    __builtin_prefetch(run.data() + at, /*for writing=*/0, /*into the second cache=*/2);
    asm volatile("");  // Or GCC drops the loop as having no effect.
  }
}

// A memcpy that writes past the caches. An ordinary store first reads the line that it replaces,
// which is wasted on memory that would not stay cached anyway. Call EndStreaming after the last.
inline void StreamingCopy(std::byte* to, const std::byte* from, size_t size) {
  size_t done = 0;
#ifdef __SSE2__
  if (size >= kCacheLineBytes) {
    done = -reinterpret_cast<uintptr_t>(to) % kCacheLineBytes;
    std::memcpy(to, from, done);
  }
  for (; size - done >= kCacheLineBytes; done += kCacheLineBytes) {
    auto* line = reinterpret_cast<__m128i*>(to + done);
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) _mm_stream_si128(line + i, _mm_loadu_si128(source + i));
  }
#endif
  std::memcpy(to + done, from + done, size - done);
}

// A store fence. Streaming stores are not ordered with other stores, not even by a lock.
inline void EndStreaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace tensorferry
