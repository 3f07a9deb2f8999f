#include "tensor/kernels/differing_lines.h"

#include "tensor/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/kernels/differing_lines.cc"
#include <hwy/foreach_target.h>

#include "tensor/kernels/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {

size_t CompareLines(const std::byte* a, const std::byte* b, size_t size, DifferingLine* found) {
  constexpr size_t kAhead = 2048;
  const hn::CappedTag<uint8_t, kCacheLineBytes> d;
  size_t count = 0;
  for (size_t line = 0; line < size; line += kCacheLineBytes) {
    PrefetchLine(a + line + kAhead);
    PrefetchLine(b + line + kAhead);
    uint64_t mask = 0;
    for (size_t at = 0; at < kCacheLineBytes; at += hn::MaxLanes(d)) {
      uint64_t bits = 0;
      hn::StoreMaskBits(d, hn::Ne(LoadBytes(d, a + line + at), LoadBytes(d, b + line + at)),
                        reinterpret_cast<uint8_t*>(&bits));
      mask |= bits << at;
    }
    // Without a branch, since nothing predicts which lines differ.
    found[count] = {mask, line};
    count += mask != 0 ? 1 : 0;
  }
  return count;
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(CompareLines);

size_t FindDifferingLines(const std::byte* a, const std::byte* b, size_t size,
                          DifferingLine* found) {
  return HWY_DYNAMIC_DISPATCH(CompareLines)(a, b, size, found);
}

}  // namespace tensorferry
#endif
