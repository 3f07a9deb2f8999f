#include "tensor/overlap.h"

#include <set>

#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

// A view with any strides, within the middle of `memory`.
StridedBytes RandomView(std::mt19937& random, Data& memory) {
  Dims shape(random() % 4);
  Dims strides(shape.size());
  for (int64_t& extent : shape) extent = 1 + static_cast<int64_t>(random() % 4);
  for (int64_t& stride : strides) stride = static_cast<int64_t>(random() % 25) - 12;
  const DType dtype = random() % 2 == 0 ? DType::kUInt8 : DType::kInt16;
  void* data = &memory[memory.size() / 2 + random() % 24];
  return Must(StridedBytes::From({data, dtype, shape, strides}, Access::kRead));
}

std::set<const std::byte*> AddressesOf(const StridedBytes& tensor) {
  std::set<const std::byte*> addresses;
  for (uint64_t i = 0; i < tensor.size(); ++i) addresses.insert(tensor.RunAt(i).data());
  return addresses;
}

bool Meet(const StridedBytes& a, const StridedBytes& b) {
  const std::set<const std::byte*> of_a = AddressesOf(a);
  return std::ranges::any_of(AddressesOf(b),
                             [&](const std::byte* at) { return of_a.contains(at); });
}

StridedBytes BytesAt(Data& memory, size_t first, const Dims& shape, const Dims& strides = {}) {
  return Must(StridedBytes::From({&memory[first], shape, strides}, Access::kRead));
}

TEST(Overlap, AgreesWithListingEveryByte) {
  Data memory(1024);
  std::mt19937 random(1);
  int shared = 0;
  for (int round = 0; round < 5000; ++round) {
    const std::array views = {RandomView(random, memory), RandomView(random, memory)};
    const bool meet = Meet(views[0], views[1]);
    shared += meet ? 1 : 0;
    ASSERT_EQ(SharesBytes(views[0], views[1]), meet) << round;
    ASSERT_EQ(FindOverlap(views, [](size_t, size_t) { return true; }).has_value(), meet) << round;
    if (std::ranges::any_of(views[0].axes(), [](const auto& axis) { return axis.stride == 0; }))
      continue;
    ASSERT_EQ(OverlapsItself(views[0]), AddressesOf(views[0]).size() < views[0].size()) << round;
  }
  EXPECT_THAT(shared, testing::AllOf(testing::Gt(500), testing::Lt(4500)));
}

TEST(Overlap, TilesOfOneMatrixAgreeWithListingEveryByte) {
  Data memory(256);
  std::mt19937 random(2);
  for (int round = 0; round < 2000; ++round) {
    std::vector<StridedBytes> tiles;
    bool meet = false;
    for (int i = 0; i < 3; ++i) {
      const Dims shape = {2 + static_cast<int64_t>(random() % 3),
                          1 + static_cast<int64_t>(random() % 4)};
      const StridedBytes tile = BytesAt(memory, random() % 64, shape, {16, 1});
      for (const StridedBytes& earlier : tiles) meet |= Meet(earlier, tile);
      tiles.push_back(tile);
    }
    ASSERT_EQ(FindOverlap(tiles, [](size_t, size_t) { return true; }).has_value(), meet) << round;
  }
}

TEST(Overlap, HugeInterleavedViewsAreToldApart) {
  Data memory(8);  // Only addresses are compared.
  constexpr int64_t kMany = int64_t{1} << 36;
  EXPECT_FALSE(SharesBytes(BytesAt(memory, 0, {kMany}, {2}), BytesAt(memory, 1, {kMany}, {4})));
  EXPECT_TRUE(SharesBytes(BytesAt(memory, 0, {kMany}, {2}), BytesAt(memory, 1, {kMany}, {3})));
  EXPECT_FALSE(OverlapsItself(BytesAt(memory, 0, {1 << 18, 1 << 18}, {1, 1 << 18})));
}

TEST(Overlap, DestinationsMayBeTheSameMemoryButNotPartlyTheSame) {
  Data memory(16);
  const StridedBytes square = BytesAt(memory, 0, {2, 2});
  const StridedBytes flat = BytesAt(memory, 0, {4});
  const StridedBytes transposed = BytesAt(memory, 0, {2, 2}, {1, 2});
  const StridedBytes next = BytesAt(memory, 4, {4});
  const std::vector<Tie> ties =
      Must(CheckDestinations({{{"a", &square}, {"b", &next}, {"c", &flat}}}));
  ASSERT_EQ(ties.size(), 1);
  EXPECT_EQ(std::pair(ties[0].first, ties[0].other), (std::pair<size_t, size_t>(0, 2)));
  EXPECT_THAT(CheckDestinations({{{"a", &square}, {"t", &transposed}}}),
              Fails(kInvalidArgument, "\"a\" and \"t\" overlap"));
}

TEST(Overlap, OnlyTheListedBlocksCount) {
  Data memory(64);
  const StridedBytes first = BytesAt(memory, 0, {4});
  const StridedBytes one_block_on = BytesAt(memory, 4, {4});
  const BlockIndex even({0, 4, 2});
  const BlockIndex adjacent({0, 4, 3});
  EXPECT_OK(CheckDestinations({{{"a", &first, &even, 4}, {"b", &one_block_on, &even, 4}}}));
  EXPECT_THAT(
      CheckDestinations({{{"a", &first, &adjacent, 4}, {"b", &one_block_on, &adjacent, 4}}}),
      Fails(kInvalidArgument, "overlap"));
}

}  // namespace
}  // namespace tensorferry
