// The socket back end's parts that need no network.

#include <random>

#include "dataplane/backends/socket/receive_table.h"
#include "dataplane/backends/socket/route_plan.h"
#include "dataplane/backends/socket/send_queue.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;

TEST(SocketHello, SurvivesItsTextAndRefusesFieldsOutOfRange) {
  const SocketHello hello{7, 8, SocketHello::Purpose::kAnswererSends, 2, 3, 4, 1};
  EXPECT_EQ(SocketHello::Parse(hello.ToText())->ToText(), hello.ToText());
  EXPECT_FALSE(SocketHello::Parse(hello.ToText().substr(4)));
  EXPECT_FALSE(SocketHello::Parse(SocketHello{.route = 1, .routes = 1}.ToText()));
  EXPECT_FALSE(SocketHello::Parse(SocketHello{.routes = kMaxRoutes + 1}.ToText()));
  EXPECT_FALSE(SocketHello::Parse(SocketHello{.slot = kStreamSlots}.ToText()));
}

TEST(RecordSplitter, FindsEachRecordHoweverTheBytesAreCut) {
  std::mt19937 random(1);
  ByteBuffer wire;
  std::vector<Data> sent;
  for (uint32_t size : {0U, 1U, 15U, 0U, 700U, uint32_t{kMaxRecordSize}, 16U}) {
    wire.Append(BytesOfValue(RecordHeader{size, RecordType::kPacket, sent.size()}));
    wire.Append(std::as_bytes(std::span(sent.emplace_back(Pattern(size, size)))));
  }
  for (size_t longest : {1, 5, 40, 1000, 100'000}) {
    RecordSplitter splitter;
    std::vector<Data> found;
    for (Bytes rest = wire.bytes(); !rest.empty();) {
      const Bytes piece = rest.first(std::min(rest.size(), 1 + random() % longest));
      rest = rest.subspan(piece.size());
      ASSERT_TRUE(splitter.Feed(piece, [&](const RecordHeader& header, Bytes body) {
        const auto* bytes = reinterpret_cast<const uint8_t*>(body.data());
        found.emplace_back(bytes, bytes + body.size());
        return header.number + 1 == found.size();
      }));
    }
    EXPECT_TRUE(found == sent) << longest;
  }
}

TEST(RecordSplitter, RefusesALengthPastTheLimitAtItsHeader) {
  const RecordHeader header{kMaxRecordSize + 1, RecordType::kPacket, 0};
  EXPECT_FALSE(RecordSplitter().Feed(BytesOfValue(header), [](auto&&...) { return true; }));
}

TEST(ReceivingPull, IsWholeOnceWhenRangesComeTwiceAndInAnyOrder) {
  struct : BulkReceive::Listener {
    void OnStaged(StagedBytes) override {}
    void OnWhole(bool) override {}
    void OnDestinationFailed(const absl::Status&) override {}
  } listener;
  std::array<std::byte, 40> memory{};
  Payload destination;
  destination.Append(StridedBytes(memory));
  std::mt19937 random(2);
  for (int round = 0; round < 200; ++round) {
    ReceivingPull pull(destination, listener);
    std::vector<bool> written(memory.size());
    for (bool whole = false; !whole;) {
      const size_t begin = random() % memory.size();
      const size_t end = std::min(memory.size(), begin + 1 + random() % 8);
      std::fill(written.begin() + static_cast<int>(begin), written.begin() + static_cast<int>(end),
                true);
      whole = std::ranges::count(written, false) == 0;
      ASSERT_EQ(pull.NoteWritten(begin, end), whole);
    }
    EXPECT_FALSE(pull.NoteWritten(0, 1));
  }
}

// The mean count over many periods, with 5% of noise.
double MeanStreamCount(StreamCount& streams, const std::function<double(int)>& rate_of) {
  std::mt19937 random(3);
  std::uniform_real_distribution noise(0.95, 1.05);
  double sum = 0;
  for (int period = 0; period < 2000; ++period) {
    sum += streams.count();
    streams.OnPeriod(rate_of(streams.count()) * noise(random));
  }
  return sum / 2000;
}

TEST(StreamCount, TakesAsManyAsHelpAndFollowsAChange) {
  StreamCount streams;
  EXPECT_LT(MeanStreamCount(streams, [](int) { return 1.0; }), 1.1);
  EXPECT_GT(MeanStreamCount(streams, [](int count) { return count; }), 7.3);
  EXPECT_NEAR(MeanStreamCount(streams, [](int count) { return std::min(count, 2); }), 2.5, 0.6);
}

TEST(StreamCount, ReachesTheMostWithinEightPeriodsWhereEachFlowIsCapped) {
  StreamCount streams;
  for (int period = 0; period < 8; ++period) streams.OnPeriod(streams.count());
  EXPECT_EQ(streams.count(), kMaxPoolStreams);
}

class SendQueueTest : public testing::Test {
 protected:
  static constexpr uint64_t kSize = 4 << 20;

  std::shared_ptr<SendingPull> Add(uint32_t channel, bool is_copy = false) {
    auto pull = std::make_shared<SendingPull>();
    pull->id.channel = channel;
    pull->is_large = true;
    queue_.Add(
        {std::make_shared<SendingPiece>(SendingPiece{pull, 0, nullptr, is_copy, kSize}), 0, kSize});
    return pull;
  }
  Batch Take(SendQueue::Taker& taker) {
    uint64_t limit = 0;
    return queue_.Take(taker, limit);
  }

  SendQueue queue_;
  SendQueue::Taker& first_ = queue_.AddTaker(0, 1, /*can_lend=*/true);
  SendQueue::Taker& second_ = queue_.AddTaker(1, 1, /*can_lend=*/true);
};

TEST_F(SendQueueTest, AFailedStreamsUnacknowledgedBatchesGoToAnother) {
  Add(0);
  const uint64_t arrived = Take(first_).size;
  Take(first_);
  EXPECT_FALSE(queue_.Acknowledge(first_, 3));
  EXPECT_THAT(queue_.Acknowledge(first_, 1)->whole_pieces, testing::IsEmpty());
  queue_.Retire(first_);
  uint64_t offset = arrived;
  uint64_t batches = 0;
  for (Batch batch = Take(second_); batch.size > 0; batch = Take(second_), ++batches)
    EXPECT_EQ(batch.segments[0].offset, std::exchange(offset, offset + batch.size));
  EXPECT_EQ(offset, kSize);
  EXPECT_THAT(queue_.Acknowledge(second_, batches)->whole_pieces, testing::SizeIs(1));
  EXPECT_FALSE(queue_.active());
}

TEST_F(SendQueueTest, ChannelsTakeTurnsAndAStoppedPullIsSkipped) {
  const auto stopped = Add(1);
  Add(2);
  std::vector<uint32_t> channels;
  for (int i = 0; i < 5; ++i) {
    if (i == 3) stopped->gate.Close();
    channels.push_back(Take(first_).segments[0].piece->pull->id.channel);
  }
  EXPECT_THAT(channels, ElementsAre(1, 2, 1, 2, 2));
}

TEST_F(SendQueueTest, ACallersPagesAreLentButAStagingBufferIsNot) {
  const auto staged = Add(1, /*is_copy=*/true);
  const auto own = Add(2);
  EXPECT_FALSE(Take(first_).lends_pages);
  EXPECT_TRUE(Take(first_).lends_pages);
  EXPECT_FALSE(queue_.HasLentPages(first_, *staged));
  EXPECT_TRUE(queue_.HasLentPages(first_, *own));
  queue_.Acknowledge(first_, 2);
  EXPECT_FALSE(queue_.HasLentPages(first_, *own));
}

std::vector<std::string> Plan(const std::vector<std::string>& ours,
                              const std::vector<std::string>& theirs, bool named = true) {
  std::vector<NetworkInterface> interfaces;
  interfaces.reserve(ours.size());
  for (const std::string& address : ours)
    interfaces.push_back({.name = "ours", .address = address, .netmask = "255.255.255.0"});
  std::vector<HostPort> targets;
  targets.reserve(theirs.size());
  for (const std::string& host : theirs) targets.push_back({host, 1});
  std::vector<std::string> routes;
  for (const RoutePlan& plan : PlanRoutes(interfaces, named, targets))
    routes.push_back(plan.from_host + ">" + plan.targets.at(0).host);
  return routes;
}

TEST(PlanRoutes, PairsBySubnetThenByOrderAndLeavesNoInterfaceOut) {
  EXPECT_THAT(Plan({"1.0.1.1", "1.0.2.1"}, {"1.0.2.2", "1.0.1.2"}),
              ElementsAre("1.0.1.1>1.0.1.2", "1.0.2.1>1.0.2.2"));
  EXPECT_THAT(Plan({"1.0.1.1", "1.0.2.1"}, {"2.0.1.2", "2.0.2.2"}),
              ElementsAre("1.0.1.1>2.0.1.2", "1.0.2.1>2.0.2.2"));
  EXPECT_THAT(Plan({"1.0.1.1", "1.0.1.3"}, {"1.0.1.2"}),
              ElementsAre("1.0.1.1>1.0.1.2", "1.0.1.3>1.0.1.2"));
  EXPECT_THAT(Plan({"1.0.1.1"}, {"1.0.1.2", "1.0.2.2"}, /*named=*/false),
              ElementsAre(">1.0.1.2", ">1.0.2.2"));
  EXPECT_THAT(Plan({"1.0.1.1"}, {"fe80::2%theirs"}), ElementsAre(">fe80::2%ours"));
}

}  // namespace
}  // namespace tensorferry
