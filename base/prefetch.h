#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorferry {

// In bytes that are copied meanwhile.
inline constexpr uint64_t kPrefetchDistance = 16'000;

// The processor foresees only adjacent bytes. This has it load the start of a run that is soon to
// be copied, which about doubles the speed of runs of a few KiB.
inline void Prefetch(std::span<const std::byte> run) {
  constexpr size_t kCacheLine = 64;
  constexpr size_t kEnough = 4096;
  for (size_t at = 0; at < std::min(run.size(), kEnough); at += kCacheLine) {
    __builtin_prefetch(run.data() + at, /*for writing=*/0, /*into the second cache=*/2);
    asm volatile("");  // Or GCC drops the loop as having no effect.
  }
}

}  // namespace tensorferry
