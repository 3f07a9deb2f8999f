#include "tensor/strided.h"

#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

TEST(StridedBytes, RandomLayoutsCutAtRandomPlaces) {
  std::mt19937 random(7);
  for (int round = 0; round < 1000; ++round) {
    Dims shape(random() % 5);
    for (int64_t& extent : shape) extent = static_cast<int64_t>(random() % 7);
    const RandomLayout layout(random, EveryDType()[random() % EveryDType().size()], shape);
    const StridedBytes bytes = Must(StridedBytes::From(layout.view, Access::kWrite));
    const Data original = layout.Gather();
    const Data replacement = Pattern(original.size(), round);
    const Data expected = layout.MemoryAfterScatter(replacement);

    Data packed(bytes.size());
    for (size_t offset = 0, length = 0; offset < packed.size(); offset += length) {
      length = 1 + random() % (packed.size() - offset);
      bytes.Pack(offset, std::as_writable_bytes(std::span(packed).subspan(offset, length)));
      bytes.Unpack(offset, std::as_bytes(std::span(replacement).subspan(offset, length)));
    }
    ASSERT_EQ(packed, original) << round;
    ASSERT_EQ(layout.memory, expected) << round;
  }
}

TEST(StridedBytes, RangeOfARandomLayoutHasItsBytesInFewPieces) {
  std::mt19937 random(8);
  for (int round = 0; round < 1000; ++round) {
    Dims shape(random() % 5);
    for (int64_t& extent : shape) extent = static_cast<int64_t>(1 + random() % 6);
    const RandomLayout layout(random, EveryDType()[random() % EveryDType().size()], shape);
    const StridedBytes bytes = Must(StridedBytes::From(layout.view, Access::kRead));
    const auto offset = static_cast<ptrdiff_t>(random() % bytes.size());
    const auto length = static_cast<ptrdiff_t>(1 + random() % (bytes.size() - offset));

    const std::vector<StridedBytes> pieces = bytes.Range(offset, length);
    ASSERT_LE(pieces.size(), 2 * bytes.axes().size() + 1) << round;
    Data packed;
    for (const StridedBytes& piece : pieces) {
      packed.resize(packed.size() + piece.size());
      piece.Pack(0, std::as_writable_bytes(std::span(packed).last(piece.size())));
    }
    const Data whole = layout.Gather();
    ASSERT_EQ(packed, Data(whole.begin() + offset, whole.begin() + offset + length)) << round;
  }
}

TEST(StridedBytes, RowMajorStridesAreOneRun) {
  std::array<float, 24> values{};
  const TensorView view(values.data(), {2, 1, 3, 4}, {12, 99, 4, 1});
  EXPECT_EQ(Must(StridedBytes::From(view, Access::kRead)).RunAt(0).size(), sizeof(values));
}

TEST(StridedBytes, BroadcastIsASourceButNoDestination) {
  Data row = {1, 2};
  const TensorView view(row.data(), {3, 2}, {0, 1});
  Data packed(6);
  Must(StridedBytes::From(view, Access::kRead)).Pack(0, std::as_writable_bytes(std::span(packed)));
  EXPECT_EQ(packed, (Data{1, 2, 1, 2, 1, 2}));
  EXPECT_THAT(StridedBytes::From(view, Access::kWrite), Fails(kInvalidArgument, "overlap"));
}

TEST(StridedBytes, BadViews) {
  float value = 0;
  const auto check = [](const TensorView& view) {
    return StridedBytes::From(view, Access::kWrite);
  };
  EXPECT_THAT(check({&value, {-1}}), Fails(kInvalidArgument, "negative"));
  EXPECT_THAT(check({&value, {int64_t{1} << 40, int64_t{1} << 40}}),
              Fails(kInvalidArgument, "too large"));
  EXPECT_THAT(check({&value, {2}, {int64_t{1} << 62}}), Fails(kInvalidArgument, "too large"));
  EXPECT_THAT(check({&value, {1, 1}, {1}}), Fails(kInvalidArgument, "2 dimensions but 1 strides"));
  EXPECT_THAT(check({&value, Dims(65, 1)}), Fails(kInvalidArgument, "limit"));
  EXPECT_THAT(check({static_cast<float*>(nullptr), {1}}), Fails(kInvalidArgument, "null"));
  EXPECT_THAT(check({&std::as_const(value), {1}}), Fails(kInvalidArgument, "read-only"));
  EXPECT_OK(check({static_cast<float*>(nullptr), {0}}));
}

}  // namespace
}  // namespace tensorferry
