#include "tensor/cache_hints.h"
#include "tensor/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/kernels/streaming_copy.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "tensor/kernels/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {

using Copy = StreamingCopier::Copy;

constexpr size_t kPageBytes = 4096;  // The hardware prefetcher follows each page by itself.
constexpr size_t kStepBytes = 2 * kCacheLineBytes;
using PageGroup = std::array<Copy, 4>;

// Cuts copies into pages: at most that many bytes, in whole lines of the destination. It copies the
// bytes before and after those lines itself.
class PageCutter {
 public:
  explicit PageCutter(std::span<const Copy> copies) : copies_(copies) {}

  // Empty ones follow the last.
  PageGroup NextGroup() { return {Next(), Next(), Next(), Next()}; }

 private:
  Copy Next() {
    while (rest_.size == 0 && !copies_.empty()) Begin();
    const Copy page{rest_.to, rest_.from, std::min(rest_.size, kPageBytes)};
    rest_ = {page.to + page.size, page.from + page.size, rest_.size - page.size};
    return page;
  }

  void Begin() {
    const auto [to, from, size] = copies_.front();
    copies_ = copies_.subspan(1);
    if (copies_.size() > kRunsAhead) PrefetchLine(copies_[kRunsAhead].from);
    const size_t head = std::min(size, BytesToNextLine(to));
    const size_t tail = (size - head) % kCacheLineBytes;
    if (head > 0) std::memcpy(to, from, head);
    if (tail > 0) std::memcpy(to + size - tail, from + size - tail, tail);
    rest_ = {to + head, from + head, size - head - tail};
  }

  // So that a run's page has been looked up by the time that it is prefetched.
  static constexpr size_t kRunsAhead = 7;

  std::span<const Copy> copies_;
  Copy rest_ = {};
};

HWY_INLINE void CopyAndPrefetch(const Copy& page, const Copy& next, size_t at) {
  if (at < next.size) PrefetchLine(next.from + at);
  CopyLine<Stores::kStreaming>(page.to + at, page.from + at);
}

void StreamGroup(const PageGroup& pages, const PageGroup& next) {
  const size_t shared = std::ranges::min(pages, {}, &Copy::size).size / kStepBytes * kStepBytes;
  for (size_t step = 0; step < shared; step += kStepBytes) {
#pragma GCC unroll 4
    for (size_t i = 0; i < pages.size(); ++i) {
      CopyAndPrefetch(pages[i], next[i], step);
      CopyAndPrefetch(pages[i], next[i], step + kCacheLineBytes);
    }
  }
  for (size_t i = 0; i < pages.size(); ++i) {
    for (size_t at = shared; at < pages[i].size; at += kCacheLineBytes)
      CopyAndPrefetch(pages[i], next[i], at);
  }
}

void StreamCopies(std::span<const Copy> copies) {
  PageCutter cutter(copies);
  for (PageGroup pages = cutter.NextGroup(); pages[0].size > 0;) {
    const PageGroup next = cutter.NextGroup();
    StreamGroup(pages, next);
    pages = next;
  }
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(StreamCopies);

void StreamingCopier::Flush() {
  HWY_DYNAMIC_DISPATCH(StreamCopies)(std::span(copies_).first(count_));
  count_ = 0;
}

void EndStreaming() { hwy::FlushStream(); }

}  // namespace tensorferry
#endif
