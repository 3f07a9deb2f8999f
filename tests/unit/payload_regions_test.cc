// Pinning a payload with a made-up transport.

#include "dataplane/transfer/payload_regions.h"

#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;

class CountingRegistrar : public MemoryRegistrar {
 public:
  absl::StatusOr<std::shared_ptr<MemoryRegion>> Register(MutableBytes wanted) override {
    if (wanted.size() > refuses_above) return ++refusals, absl::ResourceExhaustedError("too much");
    sizes.push_back(wanted.size());
    NoteInCache(wanted);
    auto region = std::make_shared<MemoryRegion>();
    region->range = wanted;
    return region;
  }
  absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterOnGpu(Gpu&, const GpuAllocation&,
                                                              MutableBytes wanted) override {
    return Register(wanted);
  }
  size_t max_region_size() const override { return largest; }
  bool caches() const override { return has_cache; }

  // Registers as a transfer of `views` would.
  void Transfer(const std::vector<TensorView>& views) {
    Payload payload;
    for (const TensorView& view : views)
      payload.Append(Must(StridedBytes::From(view, Access::kRead)));
    PayloadRegions regions(payload);
    for (uint64_t at = 0; at < payload.size(); regions.TakeHeld()) {
      const PayloadRegions::Entry* entry = regions.At(*this, nullptr, payload.RunAt(at));
      ASSERT_NE(entry, nullptr) << regions.failure();
      at += entry->region->Clip(payload.RunAt(at)).size();
    }
  }

  // As UCX's cache does, it registers the union of the new range and all that it overlaps.
  void NoteInCache(MutableBytes wanted) {
    uintptr_t begin = reinterpret_cast<uintptr_t>(wanted.data()) / 16 * 16;
    uintptr_t end = (reinterpret_cast<uintptr_t>(&wanted.back()) + 16) / 16 * 16;
    for (auto old = cache.upper_bound(begin); old != cache.end() && old->second < end;) {
      if (old->second <= begin && end <= old->first) return;
      begin = std::min(begin, old->second);
      end = std::max(end, old->first);
      old = cache.erase(old);
    }
    cache[end] = begin;
    pinned += end - begin;
  }

  std::map<uintptr_t, uintptr_t> cache;  // Where each range begins, by its end.
  size_t pinned = 0;
  int refusals = 0;
  bool has_cache = true;
  size_t largest = kMaxRegionSize;
  size_t refuses_above = SIZE_MAX;
  std::vector<size_t> sizes;
};

constexpr int64_t kCell = 64 << 10;

// Addresses that are never touched, from a multiple of every cell's size on.
uint8_t* At(int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<uint8_t*>((uintptr_t{1} << 40) + offset);
}

TEST(PayloadRegions, TenThousandViewsOfOneAllocationAreOneRegistration) {
  std::vector<TensorView> views;
  views.reserve(10'000);
  for (int64_t i = 0; i < 10'000; ++i) views.emplace_back(At(i * 7919 % 10'000 * 100), Dims{60});
  CountingRegistrar registrar;
  registrar.Transfer(views);
  EXPECT_THAT(registrar.sizes, ElementsAre(10'000 * 100 - 40));
}

TEST(PayloadRegions, LargeTensorIsCutAtFixedAddressesAndAnUnmappedGapIsLeftOut) {
  CountingRegistrar in_pieces;
  in_pieces.largest = kCell;
  in_pieces.Transfer({TensorView(At(7), {2 * kCell})});
  EXPECT_THAT(in_pieces.sizes, ElementsAre(kCell - 7, kCell, 7));
  CountingRegistrar with_gap;
  with_gap.refuses_above = 1000;
  with_gap.Transfer({TensorView(At(2000), {2, 100}, {-2000, 1})});
  EXPECT_THAT(with_gap.sizes, ElementsAre(100, 100));
  EXPECT_EQ(with_gap.refusals, 1);
}

TEST(PayloadRegions, WithoutACacheAPermutedViewPinsEachPieceOnlyOnce) {
  CountingRegistrar registrar;
  registrar.has_cache = false;
  registrar.largest = kCell;
  registrar.Transfer({TensorView(At(0), {16, 2, kCell / 16}, {kCell / 16, kCell, 1})});
  EXPECT_EQ(std::ranges::count(registrar.sizes, kCell), 2);
}

TEST(PayloadRegions, OverlappingTransfersPinBytesInProportionToTheirOwn) {
  constexpr int64_t kCount = 2000;
  for (const auto& [size, step] : {std::pair<int64_t, int64_t>(100'001, 100'001),
                                   {1 << 20, 1 << 18},
                                   {(300 << 20) + 1, (300 << 20) + 1}}) {
    CountingRegistrar registrar;
    for (int64_t i = 0; i < kCount; ++i) registrar.Transfer({TensorView(At(3 + i * step), {size})});
    EXPECT_LT(registrar.pinned, 3 * kCount * size) << size;
  }
}

}  // namespace
}  // namespace tensorferry
