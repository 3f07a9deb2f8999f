// tests/python/test_casts.py compares these casts with PyTorch's.
#include "tensor/cast.h"

#include <thread>

#include "dataplane/wire/payload.h"
#include "tensor/casting_destination.h"
#include "tensor/elementwise.h"
#include "tensor/kernels/float_cast.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"
#include "tests/unit/kernels/instruction_sets.h"

namespace tensorferry {
namespace {

std::vector<DType> CastableFloats() {
  std::vector<DType> dtypes = EveryDType();
  std::erase_if(dtypes, std::not_fn(IsCastableFloat));
  return dtypes;
}

std::pair<DType, DType> TwoFloats(std::mt19937& random) {
  std::vector<DType> dtypes = CastableFloats();
  std::shuffle(dtypes.begin(), dtypes.end(), random);
  return {dtypes[0], dtypes[1]};
}

std::byte* AsBytes(uint8_t* bytes) { return reinterpret_cast<std::byte*>(bytes); }
const std::byte* AsBytes(const uint8_t* bytes) { return reinterpret_cast<const std::byte*>(bytes); }

// One element at a time, as a GPU does.
Data CastEach(const Data& source, DType from, DType to) {
  const size_t count = source.size() / SizeOf(from);
  Data result(count * SizeOf(to));
  const auto from_number = static_cast<uint32_t>(from);
  const auto to_number = static_cast<uint32_t>(to);
  WithFloatType(from_number, [&](auto value) {
    WithFloatType(to_number, [&]<typename To>(To) {
      for (size_t i = 0; i < count; ++i) {
        std::memcpy(&value, &source[i * sizeof(value)], sizeof(value));
        const To cast = CastFloat<To>(value, from_number, to_number);
        std::memcpy(&result[i * sizeof(To)], &cast, sizeof(To));
      }
    });
  });
  return result;
}

// Every value of a narrow dtype. Of a wide one, each side of every place to round, at each
// exponent.
Data TellingValues(DType dtype) {
  const size_t size = SizeOf(dtype);
  Data values;
  const auto add = [&](auto value) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&value);
    values.insert(values.end(), bytes, bytes + size);
  };
  if (size <= 2) {
    for (uint32_t bits = 0; bits < 1U << (8 * size); ++bits) add(bits);
    return values;
  }
  values = Pattern(80'000, 1);
  for (uint32_t exponent = 0; exponent < 512; ++exponent) {
    for (int bit = 12; bit < 24; ++bit) {
      for (const uint32_t mantissa : {1U << bit, 3U << bit, 0U - (1U << bit)}) {
        for (const uint32_t beside : {-1U, 0U, 1U}) {
          const float value = FloatOf(exponent << 23 | ((mantissa + beside) & 0x7fffff));
          size == 4 ? add(value) : add(static_cast<double>(value));
        }
      }
    }
  }
  return values;
}

FERRY_ON_EACH_INSTRUCTION_SET(FloatCasts);

TEST_P(FloatCasts, VectorsGiveTheBitsOfSingleElements) {
  for (const DType from : CastableFloats()) {
    const Data source = TellingValues(from);
    for (const DType to : CastableFloats()) {
      if (from == to) continue;
      const Data expected = CastEach(source, from, to);
      Data result(expected.size());
      CastFloats(AsBytes(result.data()), to, AsBytes(source.data()), from,
                 source.size() / SizeOf(from), Stores::kCached);
      ASSERT_TRUE(result == expected) << NameOf(from) << " to " << NameOf(to);
    }
  }
}

TEST_P(FloatCasts, WriteExactlyTheirElementsAtAnyAlignment) {
  std::mt19937 random(1);
  for (int round = 0; round < 600; ++round) {
    const auto [from, to] = TwoFloats(random);
    const size_t count = random() % (round % 3 == 0 ? 20 : 800);
    const size_t skipped = random() % 8;
    const Data source = Pattern(skipped + count * SizeOf(from), round);
    const size_t start = random() % 64;
    Data result(start + count * SizeOf(to) + 64);
    Data expected = result;
    std::ranges::copy(CastEach({source.data() + skipped, source.data() + source.size()}, from, to),
                      &expected[start]);
    CastFloats(AsBytes(&result[start]), to, AsBytes(source.data() + skipped), from, count,
               round % 2 == 0 ? Stores::kCached : Stores::kStreaming);
    EndStreaming();
    ASSERT_TRUE(result == expected) << round;
  }
}

Dims ShapeToCast(std::mt19937& random) {
  const auto up_to = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
  return random() % 2 == 0 ? Dims{up_to(4), up_to(3000)} : Dims{up_to(3), up_to(90), up_to(90)};
}

TEST(PackAndCast, TakesAnyRangeOfAnyLayout) {
  std::mt19937 random(2);
  for (int round = 0; round < 100; ++round) {
    const auto [from, to] = TwoFloats(random);
    const RandomLayout layout(random, from, ShapeToCast(random));
    const StridedBytes bytes = Must(StridedBytes::From(layout.view, Access::kRead));
    const uint64_t total = layout.view.element_count();
    const uint64_t cut = random() % total;
    Data result(total * SizeOf(to));
    PackAndCast({bytes, from}, cut, total - cut, AsBytes(&result[cut * SizeOf(to)]), to,
                Stores::kStreaming);
    EndStreaming();
    PackAndCast({bytes, from}, 0, cut, AsBytes(result.data()), to, Stores::kCached);
    ASSERT_TRUE(result == CastEach(layout.Gather(), from, to)) << round;
  }
}

TEST(CastingDestination, TakesPiecesCutAnywhereInAnyOrderByEitherWayOnTwoThreads) {
  std::mt19937 random(3);
  for (int round = 0; round < 150; ++round) {
    const auto [from, to] = TwoFloats(random);
    const RandomLayout layout(random, to, ShapeToCast(random));
    const Data source = Pattern(layout.view.element_count() * SizeOf(from), round);
    const Data expected = layout.MemoryAfterScatter(CastEach(source, from, to));
    Data staging(source.size());
    const auto cast = std::make_shared<CastingDestination>(
        Must(StridedBytes::From(layout.view, Access::kWrite)), to, from, AsBytes(staging.data()));
    Payload payload;
    payload.AppendCast(cast);
    payload.set_whole_size(round % 2 == 0 ? 0 : 1 << 30);
    ASSERT_EQ(payload.size(), source.size());

    std::vector<std::pair<ByteRange, bool>> pieces;
    for (uint64_t offset = 0; offset < source.size(); offset += pieces.back().first.length) {
      const uint64_t most = std::min<uint64_t>(source.size() - offset, random() % 2 ? 5 : 20'000);
      pieces.push_back({{offset, 1 + random() % most}, random() % 3 == 0});
    }
    std::shuffle(pieces.begin(), pieces.end(), random);
    const auto deliver = [&](size_t first) {
      for (size_t i = first; i < pieces.size(); i += 2) {
        const auto [range, in_place] = pieces[i];
        const Bytes bytes(AsBytes(&source[range.offset]), range.length);
        if (in_place) {
          std::ranges::copy(bytes, payload.RunAt(range.offset).data());
        } else {
          payload.Unpack(range.offset, bytes);
        }
      }
    };
    std::thread other(deliver, 0);
    deliver(1);
    other.join();
    if (round % 5 == 0) deliver(0);  // As after a connection is replaced.
    ASSERT_OK(cast->Finish());
    ASSERT_TRUE(layout.memory == expected) << round;
  }
}

TEST(CastingDestination, WholeElementsGoStraightToTheTarget) {
  const std::array<float, 2> source = {1.0F, -2.0F};
  std::array<uint16_t, 2> target{};
  std::array<std::byte, sizeof(source)> staging{};
  CastingDestination cast(StridedBytes(std::as_writable_bytes(std::span(target))), DType::kBFloat16,
                          DType::kFloat32, staging.data());
  cast.Write(0, std::as_bytes(std::span(source)), Stores::kCached);
  EXPECT_THAT(target, testing::ElementsAre(0x3f80, 0xc000));
  EXPECT_THAT(staging, testing::Each(std::byte{0}));
}

TEST(CastingDestination, HeedsItsTargetsGuard) {
  struct Freed : internal::MemoryGuard {
    absl::Status Check() const override { return absl::FailedPreconditionError("freed"); }
  } freed;
  float target = 7;
  TensorView view(&target, {1});
  view.guard = &freed;
  std::array<std::byte, 2> staging{};
  const auto cast =
      std::make_shared<CastingDestination>(Must(StridedBytes::From(view, Access::kWrite)),
                                           DType::kFloat32, DType::kFloat16, staging.data());
  Payload payload;
  payload.AppendCast(cast);
  EXPECT_THAT(payload.CheckMemory(0, 2), Fails(kFailedPrecondition, "freed"));
  EXPECT_THAT(cast->Finish(), Fails(kFailedPrecondition, "freed"));
  EXPECT_EQ(target, 7);
}

}  // namespace
}  // namespace tensorferry
