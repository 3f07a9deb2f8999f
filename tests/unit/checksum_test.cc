#include "tensor/checksum.h"

#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

TEST(Checksum, HasThePublishedCheckValueOfCrc64Xz) {
  EXPECT_EQ(Crc64(std::as_bytes(std::span(std::string_view("123456789")))), 0x995dc9bbdf1939fa);
}

TEST(Checksum, DoesNotDependOnLayoutOrOnWhereItIsCut) {
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    const RandomLayout layout(random, DType::kFloat32,
                              {1 + round, 1 + static_cast<int64_t>(random() % 40), 7});
    const Data packed = layout.Gather();
    const StridedBytes strided = Must(StridedBytes::From(layout.view, Access::kRead));
    const uint64_t cut = random() % packed.size();
    const uint64_t start = Crc64(strided, {0, cut}, 0, 0);
    EXPECT_EQ(Crc64(strided, {cut, packed.size() - cut}, 0, start),
              Crc64(std::as_bytes(std::span(packed))));
    EXPECT_EQ(SampleChecksum(strided),
              SampleChecksum(Must(StridedBytes::From(View(packed), Access::kRead))));
  }
}

TEST(Checksum, SamplesTakeInBothEndsAndAllOfASmallTensor) {
  for (const auto& [size, changed] : {std::pair(1024, 333), {100'000, 0}, {100'000, 99'999}}) {
    Data data = Pattern(size, 1);
    const StridedBytes bytes = Must(StridedBytes::From(View(data), Access::kRead));
    const uint64_t before = SampleChecksum(bytes);
    ++data[changed];
    EXPECT_NE(SampleChecksum(bytes), before) << changed;
  }
}

}  // namespace
}  // namespace tensorferry
