// Tells the processor's caches what a large or scattered copy is about to do.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorferry {

inline constexpr size_t kCacheLineBytes = 64;
// How many bytes ahead of a copy to prefetch.
inline constexpr uint64_t kPrefetchDistance = 16'000;

// An ordinary store first reads the line that it replaces, which is wasted on memory that would not
// stay cached anyway. A streaming one writes past the caches. Call EndStreaming after the last.
enum class Stores { kCached, kStreaming };

// Any address will do, even one that is not mapped.
inline void PrefetchLine(const std::byte* address) {
  __builtin_prefetch(address, /*for writing=*/0, /*into the second cache=*/2);
  asm volatile("");  // Or GCC drops a loop of these as having no effect.
}

// Loads the start of a run that is about to be copied. The hardware prefetcher follows only
// adjacent bytes, so this about doubles the speed of short runs. In a run of a page or more the
// hardware does the rest, and further hints would slow the copy down.
inline void Prefetch(std::span<const std::byte> run) {
  constexpr size_t kPage = 4096;
  const size_t length = run.size() < kPage ? run.size() : 2 * kCacheLineBytes;
  for (size_t at = 0; at < length; at += kCacheLineBytes) PrefetchLine(run.data() + at);
}

// A larger destination would not stay in the caches.
inline constexpr uint64_t kMaxCachedSize = 16 << 20;

// Copies with streaming stores. It gathers them, since several pages at once, with the next ones
// prefetched, go a sixth faster than one after another. All are done once it is destroyed.
class StreamingCopier {
 public:
  struct Copy {
    std::byte* to;
    const std::byte* from;
    size_t size;
  };

  StreamingCopier() {}  // NOLINT(*-member-init, *-use-equals-default): small sends make one too.
  ~StreamingCopier() {
    if (count_ > 0) Flush();
  }
  StreamingCopier(const StreamingCopier&) = delete;
  StreamingCopier& operator=(const StreamingCopier&) = delete;

  void Add(const Copy& copy) {
    if (count_ == copies_.size()) Flush();
    copies_[count_++] = copy;
  }

 private:
  void Flush();

  std::array<Copy, 128> copies_;
  size_t count_ = 0;
};

// A store fence. Streaming stores are not ordered with other stores, not even by a lock.
void EndStreaming();

}  // namespace tensorferry
