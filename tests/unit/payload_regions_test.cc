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
    if (wanted.size() > refuses_above) return absl::ResourceExhaustedError("too much");
    sizes.push_back(wanted.size());
    auto region = std::make_shared<MemoryRegion>();
    region->range = wanted;
    return region;
  }
  absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterOnGpu(Gpu&, const GpuAllocation&,
                                                              MutableBytes wanted) override {
    return Register(wanted);
  }
  size_t max_region_size() const override { return largest; }

  // Registers as a transfer of `views` would.
  void Transfer(const std::vector<TensorView>& views) {
    Payload payload;
    for (const TensorView& view : views)
      payload.Append(Must(StridedBytes::From(view, Access::kRead)));
    PayloadRegions regions(payload);
    for (uint64_t at = 0; at < payload.size();)
      at += Must(regions.At(*this, payload.RunAt(at)))->Clip(payload.RunAt(at)).size();
  }

  size_t largest = SIZE_MAX;
  size_t refuses_above = SIZE_MAX;
  std::vector<size_t> sizes;
};

TEST(PayloadRegions, TenThousandViewsOfOneAllocationAreOneRegistration) {
  Data memory(10'000 * 100);
  std::vector<TensorView> views;
  views.reserve(10'000);
  for (size_t i = 0; i < 10'000; ++i)
    views.emplace_back(&memory[i * 7919 % 10'000 * 100], Dims{60});
  CountingRegistrar registrar;
  registrar.Transfer(views);
  EXPECT_THAT(registrar.sizes, ElementsAre(memory.size() - 40));
}

TEST(PayloadRegions, LargeTensorGoesInPiecesAndAnUnmappedGapIsLeftOut) {
  Data memory(2500);
  CountingRegistrar in_pieces;
  in_pieces.largest = 1000;
  in_pieces.Transfer({View(memory)});
  EXPECT_THAT(in_pieces.sizes, ElementsAre(1000, 1000, 500));
  CountingRegistrar with_gap;
  with_gap.refuses_above = 1000;
  with_gap.Transfer({TensorView(&memory[2000], {2, 100}, {-2000, 1})});
  EXPECT_THAT(with_gap.sizes, ElementsAre(100, 100));
}

TEST(PayloadRegions, PermutedViewPinsEachPieceOnlyOnce) {
  Data memory(2000);
  CountingRegistrar registrar;
  registrar.largest = 1000;
  registrar.Transfer({TensorView(memory.data(), {10, 2, 100}, {100, 1000, 1})});
  EXPECT_EQ(std::count(registrar.sizes.begin(), registrar.sizes.end(), 1000), 2);
}

}  // namespace
}  // namespace tensorferry
