// Copies cache lines. Highway includes this once for each instruction set.
#if defined(FERRY_LINES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRY_LINES_INL_H
#undef FERRY_LINES_INL_H
#else
#define FERRY_LINES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "tensor/cache_hints.h"

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Highway's loads and stores may alias any type. These also take any alignment.
template <typename D>
HWY_INLINE hn::Vec<D> LoadBytes(D d, const std::byte* from) {
#if HWY_TARGET == HWY_SCALAR
  hn::TFromD<D> lane;
  std::memcpy(&lane, from, sizeof(lane));
  return hn::Set(d, lane);
#else
  return hn::BitCast(
      d, hn::LoadU(hn::Repartition<uint8_t, D>(), reinterpret_cast<const uint8_t*>(from)));
#endif
}

template <typename D>
HWY_INLINE void StoreBytes(hn::Vec<D> vector, D /*d*/, std::byte* to) {
#if HWY_TARGET == HWY_SCALAR
  const hn::TFromD<D> lane = hn::GetLane(vector);
  std::memcpy(to, &lane, sizeof(lane));
#else
  const hn::Repartition<uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, reinterpret_cast<uint8_t*>(to));
#endif
}

HWY_INLINE size_t BytesToNextLine(const std::byte* address) {
  return -reinterpret_cast<uintptr_t>(address) % kCacheLineBytes;
}

// For streaming, `to` must begin a line.
template <Stores kStores>
HWY_INLINE void CopyLine(std::byte* to, const std::byte* from) {
  const hn::CappedTag<uint64_t, kCacheLineBytes / sizeof(uint64_t)> d;
#pragma GCC unroll 8
  for (size_t at = 0; at < kCacheLineBytes; at += hn::MaxLanes(d) * sizeof(uint64_t)) {
    if constexpr (kStores == Stores::kStreaming) {
      hn::Stream(LoadBytes(d, from + at), d, reinterpret_cast<uint64_t*>(to + at));
    } else {
      StoreBytes(LoadBytes(d, from + at), d, to + at);
    }
  }
}

// For a source that is in the cache. Only whole lines are streamed.
template <Stores kStores>
HWY_INLINE void CopyLines(std::byte* to, const std::byte* from, size_t size) {
  size_t done = kStores == Stores::kStreaming ? std::min(size, BytesToNextLine(to)) : 0;
  if (done > 0) std::memcpy(to, from, done);
  for (; size - done >= kCacheLineBytes; done += kCacheLineBytes) {
    CopyLine<kStores>(to + done, from + done);
  }
  if (done < size) std::memcpy(to + done, from + done, size - done);
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
