#include "tensor/cache_hints.h"
#include "tensor/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/kernels/streaming_copy.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "tensor/kernels/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {

void StreamLines(std::byte* to, const std::byte* from, size_t size,
                 std::span<const std::byte> next) {
  constexpr size_t kAhead = 4096;  // The hardware prefetcher stops at the end of each page.
  size_t done = std::min(size, BytesToNextLine(to));
  if (done > 0) std::memcpy(to, from, done);
  for (; size - done >= kAhead + kCacheLineBytes; done += kCacheLineBytes) {
    PrefetchLine(from + done + kAhead);
    CopyLine<Stores::kStreaming>(to + done, from + done);
  }
  for (size_t at = 0; at < next.size() && size - done >= kCacheLineBytes;
       at += kCacheLineBytes, done += kCacheLineBytes) {
    PrefetchLine(next.data() + at);
    CopyLine<Stores::kStreaming>(to + done, from + done);
  }
  CopyLines<Stores::kStreaming>(to + done, from + done, size - done);
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(StreamLines);

void StreamingCopy(std::byte* to, const std::byte* from, size_t size,
                   std::span<const std::byte> next) {
  HWY_DYNAMIC_DISPATCH(StreamLines)(to, from, size, next);
}

void EndStreaming() { hwy::FlushStream(); }

}  // namespace tensorferry
#endif
