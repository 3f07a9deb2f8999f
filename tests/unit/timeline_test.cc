#include "telemetry/timeline.h"

#include "control/monitoring/wait_list.h"
#include "telemetry/meters.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

class TimelineTest : public testing::Test {
 protected:
  absl::Status Collect(uint64_t trace_id, bool stop = false) {
    return timeline_.Collect(trace_id, stop, now_, batch_);
  }
  void Add(const std::string& name, const std::string& peer = "",
           Timeline::ScopeMemo* memo = nullptr) {
    timeline_.Add({.begin = now_, .end = now_}, name, "s", peer, memo);
  }
  std::vector<std::string> Peers() const {
    std::vector<std::string> peers;
    peers.reserve(batch_.spans.size());
    for (const Timeline::Span& span : batch_.spans)
      peers.push_back(batch_.scopes.at(span.scope).second);
    return peers;
  }

  Instant now_ = Instant() + 1h;
  Timeline timeline_;
  Timeline::Batch batch_;
};

TEST_F(TimelineTest, EachSpanIsCollectedOnceWithItsOwnScope) {
  Timeline::ScopeMemo b;
  ASSERT_OK(Collect(1));
  Add("x", "a");
  Add("yz", "b", &b);
  ASSERT_OK(Collect(1));
  EXPECT_THAT(Peers(), ElementsAre("a", "b"));
  EXPECT_THAT(batch_.names, ElementsAre('x', 'y', 'z'));
  Add("x", "b", &b);  // Its place in the last batch means nothing in this one.
  Add("x", "c");
  ASSERT_OK(Collect(1, /*stop=*/true));
  EXPECT_THAT(Peers(), ElementsAre("b", "c"));
  EXPECT_TRUE(batch_.last);
  EXPECT_FALSE(timeline_.on());
}

TEST_F(TimelineTest, ProfilerThatIsGoneHoldsNobodyUp) {
  ASSERT_OK(Collect(1));
  Add("of the first");
  EXPECT_THAT(Collect(2), Fails(kAlreadyExists, "another trace"));
  now_ += Timeline::kLease + 1ns;
  EXPECT_FALSE(timeline_.Close(now_));
  ASSERT_OK(Collect(2));
  EXPECT_TRUE(batch_.spans.empty());
}

TEST_F(TimelineTest, TurnsItselfOffOnceNobodyCollects) {
  ASSERT_OK(Collect(1));
  now_ += Timeline::kLease + 1ns;
  Add("x");
  EXPECT_FALSE(timeline_.on());
}

TEST_F(TimelineTest, MemoryIsBoundedAndTheRestCounted) {
  ASSERT_OK(Collect(1));
  Add(std::string(4096, 'n'));
  for (size_t i = 0; i < Timeline::kMaxSpans + 2; ++i) Add("");
  ASSERT_OK(Collect(1));
  EXPECT_EQ(batch_.spans.size(), Timeline::kMaxSpans);
  EXPECT_EQ(batch_.names.size(), Timeline::kMaxSpanNameSize);
  EXPECT_EQ(batch_.dropped, 3);
  ASSERT_OK(Collect(1));
  EXPECT_EQ(batch_.dropped, 0);
}

TEST(Meters, LatenciesFallInTheirBucketsAndFailuresInNone) {
  Meters meters;
  const auto count = [&](Nanos latency, uint8_t code = 0) {
    meters.Count({Instant(), Instant() + latency, 0, 10, Activity::kSend, Transport::kTcp, code});
  };
  for (const Nanos latency : {0ns, 1023ns, 1024ns, 2048ns, Nanos(100h)}) count(latency);
  count(1s, Event::CodeOf(absl::AbortedError("")));
  const auto& sends = meters.of(Transport::kTcp).transfers[static_cast<size_t>(Activity::kSend)];
  EXPECT_THAT(std::vector(sends.buckets.begin(), sends.buckets.begin() + 4),
              ElementsAre(2, 1, 1, 0));
  EXPECT_EQ(sends.buckets.back(), 1);
  EXPECT_EQ(sends.bytes, 50);
  EXPECT_EQ(sends.failures[static_cast<size_t>(kAborted)], 1);
}

TEST(WaitList, KeepsTheOldestAndCountsAll) {
  WaitList list;
  for (int i = 0; i < 1000; ++i) {
    const int second = i * 7 % 1000;
    list.Add(Instant() + 1s * second, [&] {
      return WaitList::Description{"", "", absl::StrCat(second), ""};
    });
  }
  const v1::Waits waits = list.ToProto(Instant() + 1000s);
  EXPECT_EQ(waits.count(), 1000);
  ASSERT_EQ(waits.oldest_size(), kMaxListed);
  for (int i = 0; i < waits.oldest_size(); ++i) EXPECT_EQ(waits.oldest(i).what(), absl::StrCat(i));
  EXPECT_EQ(Nanos(waits.oldest(0).waited_ns()), 1000s);
}

}  // namespace
}  // namespace tensorferry
