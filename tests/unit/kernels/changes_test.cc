#include "tensor/changes.h"

#include "tensor/change_coding.h"
#include "tensor/checksum.h"
#include "tests/support/matchers.h"
#include "tests/support/sparse_changes.h"
#include "tests/unit/kernels/instruction_sets.h"

namespace tensorferry {
namespace {

FERRY_ON_EACH_INSTRUCTION_SET(FoundChanges);

Changes Between(const Data& before, const Data& after, size_t element) {
  return FindChanges(std::as_bytes(std::span(before)), std::as_bytes(std::span(after)), element,
                     SIZE_MAX)
      .value_or(Changes());
}

StridedBytes WholeOf(Data& data) { return StridedBytes(std::as_writable_bytes(std::span(data))); }

MATCHER_P(AreTheChanges, expected, "") {
  return arg.positions == expected.positions && arg.flips == expected.flips;
}

TEST_P(FoundChanges, AreExactlyTheElementsThatDifferAndSurviveCoding) {
  std::mt19937 random(1);
  for (size_t round = 0; round < 300; ++round) {
    const size_t element = size_t{1} << round % 6;
    const size_t count = round < 100 ? round : random() % 20'000;
    const Data before = Pattern(count * element, round);
    const Data after = WithFlips(before, size_t{1} << random() % 14, round);
    Changes expected{element};
    for (size_t i = 0; i < count; ++i) {
      if (std::memcmp(&before[i * element], &after[i * element], element) == 0) continue;
      expected.positions.push_back(i);
      for (size_t at = i * element; at < (i + 1) * element; ++at)
        expected.flips.push_back(static_cast<std::byte>(before[at] ^ after[at]));
    }
    ASSERT_THAT(Between(before, after, element), AreTheChanges(expected)) << round;
    ASSERT_THAT(
        Must(DecodeChanges(Must(EncodeChanges(expected)), expected.count(), element, count)),
        AreTheChanges(expected))
        << round;
    if (expected.count() == 0) continue;
    EXPECT_FALSE(FindChanges(std::as_bytes(std::span(before)), std::as_bytes(std::span(after)),
                             element, expected.count() - 1));
  }
}

TEST(Changes, TurnAnyLayoutIntoTheNextVersionAndTouchNothingElse) {
  std::mt19937 random(2);
  for (const DType dtype : EveryDType()) {
    RandomLayout layout(random, dtype, {7, 33, static_cast<int64_t>(1 + random() % 400)});
    const Data before = layout.Gather();
    const Data after = WithFlips(before, 100, 3);
    const Data expected = layout.MemoryAfterScatter(after);
    const StridedBytes tensor = Must(StridedBytes::From(layout.view, Access::kWrite));
    const Changes changes = Between(before, after, SizeOf(dtype));
    std::vector<uint64_t> foreseen = BlockChecksums(tensor, {0, tensor.size()});
    ApplyToChecksums(changes, tensor.size(), foreseen);
    ApplyChanges(changes, tensor);
    ASSERT_TRUE(layout.memory == expected) << NameOf(dtype);
    ASSERT_EQ(foreseen, BlockChecksums(tensor, {0, tensor.size()})) << NameOf(dtype);
    const Bytes last = std::as_bytes(std::span(after)).subspan((foreseen.size() - 1) * (64 << 10));
    ASSERT_EQ(foreseen.back(), Crc64(last));
  }
}

TEST(Changes, MoveToAnyOverlappingBox) {
  std::mt19937 random(3);
  for (int round = 0; round < 300; ++round) {
    const Dims shape(1 + round % 4, 9);
    Box from = Box::Whole(shape);
    Box to = from;
    for (Box* box : {&from, &to}) {
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        box->offset[dim] = static_cast<int64_t>(random() % 5);
        box->shape[dim] = static_cast<int64_t>(5 + random() % 5) - box->offset[dim];
      }
    }
    const auto part = [&](Data& whole, const Box& box) {
      const TensorView view(static_cast<void*>(whole.data()), DType::kBFloat16, shape);
      return Must(StridedBytes::From(PartOf(view, Box::Whole(shape), box), Access::kWrite));
    };
    const auto packed = [&](Data& whole, const Box& box) {
      Data bytes(2 * box.volume());
      part(whole, box).Pack(0, std::as_writable_bytes(std::span(bytes)));
      return bytes;
    };
    Data before = Pattern(2 * Box::Whole(shape).volume(), round);
    Data changed = WithFlips(packed(before, from), 5, round);
    const Changes changes = Between(packed(before, from), changed, 2);
    Data after = before;
    part(after, from).Unpack(0, std::as_bytes(std::span(changed)));
    ASSERT_THAT(MoveChanges(changes, from, to),
                AreTheChanges(Between(packed(before, to), packed(after, to), 2)))
        << from.ToString() << " to " << to.ToString();
  }
}

TEST(Changes, OfSeveralStepsCombineAndCancel) {
  std::vector<Data> versions = {Pattern(4000, 1)};
  for (int i = 1; i <= 4; ++i) versions.push_back(WithFlips(versions.back(), 10, i));
  versions.push_back(versions[2]);
  std::vector<Changes> steps;
  for (size_t i = 1; i < versions.size(); ++i)
    steps.push_back(Between(versions[i - 1], versions[i], 4));
  const Changes all = CombineChanges(steps);
  EXPECT_THAT(all, AreTheChanges(Between(versions[0], versions[2], 4)));
  ApplyChanges(all, WholeOf(versions[0]));
  EXPECT_TRUE(versions[0] == versions[2]);
}

TEST(Changes, ThatAreMalformedAreAnError) {
  const Changes changes{1, {3, 254, 255, 1000}, std::vector(4, std::byte{1})};
  const std::string encoded = Must(EncodeChanges(changes));
  EXPECT_THAT(Must(DecodeChanges(encoded, 4, 1, 1001)), AreTheChanges(changes));
  EXPECT_THAT(DecodeChanges(encoded, 4, 1, 1000), Fails(kDataLoss, "malformed"));
  for (const uint64_t count : {uint64_t{0}, uint64_t{3}, uint64_t{5}, UINT64_MAX})
    EXPECT_THAT(DecodeChanges(encoded, count, 1, 1001), Fails(kDataLoss)) << count;
  for (size_t size = 0; size < encoded.size(); ++size)
    EXPECT_THAT(DecodeChanges(encoded.substr(0, size), 4, 1, 1001), Fails(kDataLoss)) << size;
}

}  // namespace
}  // namespace tensorferry
