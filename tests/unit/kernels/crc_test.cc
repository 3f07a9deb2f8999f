#include <lzma.h>

#include "tensor/checksum.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"
#include "tests/unit/kernels/instruction_sets.h"

namespace tensorferry {
namespace {

FERRY_ON_EACH_INSTRUCTION_SET(Crc);

TEST_P(Crc, IsLiblzmasAtAnyLengthAlignmentAndStart) {
  std::mt19937_64 random(1);
  const Data data = Pattern(100'000, 1);
  for (size_t round = 0; round < 700; ++round) {
    const size_t length = round < 600 ? 2000 + round : random() % data.size();
    const std::span bytes = std::span(data).subspan(round % 2 * (data.size() - length), length);
    const uint64_t start = round % 3 == 0 ? 0 : random();
    ASSERT_EQ(Crc64(std::as_bytes(bytes), start), lzma_crc64(bytes.data(), length, start))
        << length;
  }
}

TEST_P(Crc, OfATransposedTensorIsThatOfItsRows) {
  std::mt19937 random(2);
  RandomLayout layout(random, DType::kFloat32, {500, 300});
  layout.view = TensorView(layout.memory.data(), DType::kFloat32, {500, 300}, {1, 500});
  const Data packed = layout.Gather();
  const StridedBytes tensor = Must(StridedBytes::From(layout.view, Access::kRead));
  EXPECT_EQ(Crc64(tensor, {7, packed.size() - 9}, 0, 1),
            lzma_crc64(&packed[7], packed.size() - 9, 1));
}

}  // namespace
}  // namespace tensorferry
