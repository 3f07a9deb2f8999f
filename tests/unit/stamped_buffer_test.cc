#include "perf/common/stamped_buffer.h"

#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

TEST(StampedBuffer, ShowsAStaleMessageAStaleChunkAndAWrongByte) {
  for (uint64_t size : {1, 8, 100'001}) {
    StampedBuffer buffer = Must(StampedBuffer::Allocate(size));
    buffer.Write(1, Coverage::kEveryByte);
    EXPECT_TRUE(buffer.Holds(1, Coverage::kEveryByte));
    EXPECT_FALSE(buffer.Holds(2, Coverage::kStamps));
    static_cast<uint8_t*>(buffer.view().data)[size / 2] ^= 1;
    EXPECT_FALSE(buffer.Holds(1, Coverage::kEveryByte));
  }

  StampedBuffer old = Must(StampedBuffer::Allocate(1 << 20));
  StampedBuffer fresh = Must(StampedBuffer::Allocate(1 << 20));
  old.Write(1, Coverage::kStamps);
  fresh.Write(2, Coverage::kStamps);
  constexpr size_t kAnywhere = 123'457;
  std::memcpy(static_cast<char*>(fresh.view().data) + kAnywhere,
              static_cast<char*>(old.view().data) + kAnywhere, 32 << 10);
  EXPECT_FALSE(fresh.Holds(2, Coverage::kStamps));
}

TEST(StampedBuffer, ShowsABlockFromTheWrongPlace) {
  constexpr uint64_t kBlock = 24;
  StampedBuffer cache = Must(StampedBuffer::Allocate(4 * kBlock, kBlock));
  cache.Write(0, Coverage::kEveryByte);
  auto* bytes = static_cast<char*>(cache.view().data);
  std::memcpy(bytes, bytes + 3 * kBlock, kBlock);
  EXPECT_TRUE(cache.HoldsBlocks(0, Coverage::kEveryByte, {3, 1}, {0, 1}));
  EXPECT_FALSE(cache.HoldsBlocks(0, Coverage::kStamps, {3, 1}, {0, 2}));
}

}  // namespace
}  // namespace tensorferry
