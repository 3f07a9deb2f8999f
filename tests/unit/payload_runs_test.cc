// A payload's lists of runs, against finding each run by itself.

#include "dataplane/transfer/run_grant.h"
#include "dataplane/wire/payload.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

Payload RandomPayload(std::mt19937& random, Data& memory) {
  const auto below = [&](uint32_t limit) { return static_cast<int64_t>(random() % limit); };
  Payload payload;
  for (auto parts = 1 + random() % 4; parts > 0; --parts) {
    const int64_t run = 1 + below(8);
    const int64_t rows = 1 + below(2);
    StridedBytes block = Must(StridedBytes::From(
        TensorView(&memory[random() % 64], {rows, run}, {2 * run, 1}), Access::kRead));
    if (random() % 4 == 0) {
      payload.Append(std::move(block));
      continue;
    }
    std::vector<int64_t> numbers(1 + random() % 20);
    int64_t last = 0;
    for (int64_t& number : numbers) number = last = random() % 2 == 0 ? last + 1 : below(30);
    payload.AppendBlocks(std::move(block), run * (1 + below(2)),
                         std::make_shared<BlockIndex>(std::move(numbers)), nullptr);
  }
  return payload;
}

TEST(PayloadRuns, ListHasTheRangesFirstBytesInOrderWithinItsLimits) {
  Data memory(4096);
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    const Payload payload = RandomPayload(random, memory);
    const uint64_t offset = random() % payload.size();
    const uint64_t end = offset + 1 + random() % (payload.size() - offset);
    const uint64_t shortest = random() % 6;
    const size_t most = 1 + random() % 30;
    const std::vector<MutableBytes> runs = payload.RunsIn({offset, end - offset}, shortest, most);
    uint64_t at = offset;
    for (const MutableBytes run : runs) {
      ASSERT_TRUE(at == offset || at + run.size() == end || run.size() >= shortest) << round;
      for (const std::byte& byte : run) ASSERT_EQ(&byte, payload.RunAt(at++).data()) << round;
    }
    ASSERT_LE(runs.size(), most);
    ASSERT_TRUE(at == end ||
                (at < end && (runs.size() == most || payload.RunAt(at).size() < shortest)))
        << round;
  }
}

TEST(RunGrants, OneThatIsCutShortOrDoesNotAddUpIsRefused) {
  const auto written = [](std::vector<RunGrant::Run> runs) {
    ByteBuffer out;
    RunGrant{std::move(runs), {"key"}}.AppendTo(out);
    return out;
  };
  const ByteBuffer good = written({{100, 5, 0}, {300, 7, 0}});
  EXPECT_THAT(RunGrant::Parse({12, good.bytes()}).value_or(RunGrant()).keys,
              testing::ElementsAre("key"));
  EXPECT_FALSE(RunGrant::Parse({13, good.bytes()}));
  for (size_t size = 0; size < good.size(); ++size)
    EXPECT_FALSE(RunGrant::Parse({12, good.bytes().first(size)})) << size;
  EXPECT_FALSE(RunGrant::Parse({12, written({{100, 12, 1}}).bytes()}));
  EXPECT_FALSE(RunGrant::Parse({12, written({{100, 12, 0}, {300, 0, 0}}).bytes()}));
}

}  // namespace
}  // namespace tensorferry
