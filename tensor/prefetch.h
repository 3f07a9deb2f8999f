#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorferry {

// In bytes that are copied meanwhile.
inline constexpr uint64_t kPrefetchDistance = 16'000;

// The processor foresees only adjacent bytes. This has it load the start of a run that is soon to
// be copied, which about doubles the speed of short runs. In a page or more, it foresees the rest
// by itself, and further hints slow the copy down.
inline void Prefetch(std::span<const std::byte> run) {
  constexpr size_t kCacheLine = 64;
  constexpr size_t kPage = 4096;
  const size_t length = run.size() < kPage ? run.size() : 2 * kCacheLine;
  for (size_t at = 0; at < length; at += kCacheLine) {
    __builtin_prefetch(run.data() + at, /*for writing=*/0, /*into the second cache=*/2);
    asm volatile("");  // Or GCC drops the loop as having no effect.
  }
}

}  // namespace tensorferry
