// Publications between processes, some of which freeze or die.

#include "tests/conformance/trapped.h"

namespace tensorferry {
namespace {

// Of a tensor whose rows have gaps, so that this CPU writes it on every transport.
class TrappedRows {
 public:
  TensorView view() const { return {memory_.data(), {kHuge / kRow, kRow}, {2 * kRow, 1}}; }
  bool Has(uint8_t value) const { return std::memchr(memory_.data(), value, 2 * kHuge) != nullptr; }

 private:
  TrappedMemory memory_{2 * kHuge, 4 << 20};
};

TEST_P(Conformance, RowsOfTwoTrainersBecomeColumnsOfOneReader) {
  constexpr int64_t kRows = 301;
  Data whole = Pattern(kRows * kRow, 1);
  const auto publish_rows = [&](int64_t first, int64_t count) {
    const Shard shard({&whole[first * kRow], {count, kRow}}, {first, 0}, {kRows, kRow});
    const Publication published =
        Must(session().Publish("policy", {{"w", shard}}, {.version = 7, .publishers = 2}));
    EXPECT_OK(published.WaitFetched(1));
    EXPECT_EQ(published.Retire(), 0);
    EXPECT_EQ(published.bytes_sent(), count * 1000);
  };
  AddPeer(kB, [&] { publish_rows(0, 100); });
  AddPeer(kC, [&] { publish_rows(100, kRows - 100); });
  Start();
  Data out(kRows * 1000);
  const Shard columns({out.data(), {kRows, 1000}}, {0, 17}, {kRows, kRow});
  EXPECT_EQ(Must(session().Fetch("policy", {{"w", columns}}, {}).Wait()).version, 7);
  for (int64_t row = 0; row < kRows; ++row) {
    ASSERT_EQ(std::memcmp(&out[row * 1000], &whole[row * kRow + 17], 1000), 0) << "row " << row;
  }
}

TEST_P(Conformance, SourceThatDiesMidFetchIsReplacedByAnother) {
  // Both have all of it, and the reader gives each a half.
  PeerProcess& doomed = AddPeer(kB, [&] {
    const TrappedMemory memory(2 * kHuge, 2 * kRow);  // In row 1, which is not sampled.
    const TensorView rows(memory.data(), {kHuge / kRow, kRow}, {2 * kRow, 1});
    std::ignore = Must(session().Publish("policy", {{"w", rows}}, {.publishers = 2, .copy = false}))
                      .WaitFetched(1);
  });
  AddPeer(kC, [&] {
    Data zeros(kHuge);
    EXPECT_OK(
        Must(session().Publish("policy", {{"w", Rows(zeros)}}, {.publishers = 2})).WaitFetched(1));
  });
  Start();
  // The same rows four times over, so that the doomed source surely is asked for its first.
  Data out(4 * 16 * kRow, 1);
  ShardGroup shards;
  for (int64_t i = 0; i < 4; ++i) {
    shards.emplace_back("w", Shard({&out[i * 16 * kRow], {16, kRow}}, {}, {kHuge / kRow, kRow}));
  }
  const Future<Fetched> fetch = session().Fetch("policy", shards, {});
  doomed.AwaitFrozen();
  doomed.Kill();
  EXPECT_OK(fetch.Wait());
  EXPECT_TRUE(out == Data(out.size(), 0));
}

TEST_P(Conformance, FetchFromItsOnlySourceFailsWhenThatDiesAndCanBeRepeated) {
  ShortenHeartbeats();
  PeerProcess& doomed = AddPeer(kB, [&] {
    const TrappedSource source;
    std::ignore =
        Must(session().Publish("policy", {{"w", source.view()}}, {.copy = false})).WaitFetched(1);
  });
  PeerProcess& successor = AddPeer(kC, [&] {
    AwaitTest();
    Data ones(kRow, 1);
    const Publication published = Must(session().Publish("policy", {{"w", Rows(ones)}}));
    SignalTest();
    EXPECT_OK(published.WaitFetched(1));
  });
  Start();
  const Future<Fetched> fetch = session().Fetch("policy", {.version = 0});
  doomed.AwaitFrozen();
  doomed.Kill();
  EXPECT_THAT(fetch.Wait(), Fails(kUnavailable, "\"policy\" version 0", "\"w\"", kB));
  successor.Signal();
  successor.Await();
  const Fetched again = Must(session().Fetch("policy", {.version = 0}).Wait());
  EXPECT_TRUE(BytesOf(again.tensors.at(0).second) == Data(kRow, 1));
}

TEST_P(Conformance, RetiringCutsOffAFrozenReaderWhoseFetchThenFails) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& reader = AddPeer(kB, [&] {
    const TrappedRows out;
    EXPECT_FALSE(session().Fetch("policy", {{"w", out.view()}}, {}).Wait().ok());
    EXPECT_FALSE(out.Has(2));
    SignalTest();
  });
  Start();
  Data weights(kHuge, 1);
  const Publication published =
      Must(session().Publish("policy", {{"w", Rows(weights)}}, {.copy = false}));
  reader.AwaitFrozen();
  const uint64_t with_frozen_read = published.bytes_sent();
  EXPECT_EQ(published.Retire({absl::Milliseconds(100)}), 1);
  EXPECT_LT(published.bytes_sent(), with_frozen_read);
  std::fill(weights.begin(), weights.end(), 2);
  reader.Resume();
  reader.Await();
}

TEST_P(Conformance, FetchOfADisplacedVersionGoesOnAndItsMemoryIsNotReusedMeanwhile) {
  if (IsEmulated()) GTEST_SKIP() << "it moves more than the emulator can in good time";
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& reader = AddPeer(kB, [&] {
    const TrappedRows out;
    EXPECT_OK(session().Fetch("policy", {{"w", out.view()}}, {.version = 1}).Wait());
    EXPECT_FALSE(out.Has(2) || out.Has(3));
    SignalTest();
  });
  Start();
  Data weights(kHuge);
  const auto publish = [&](uint8_t version, absl::Duration timeout) {
    std::fill(weights.begin(), weights.end(), version);
    return session().Publish("policy", {{"w", Rows(weights)}},
                             {.version = version, .timeout = timeout, .keep = 1});
  };
  std::optional<Publication> first = Must(publish(1, kLongWait));
  reader.AwaitFrozen();
  const Publication second = Must(publish(2, kLongWait));
  EXPECT_TRUE(first->retired());
  first.reset();
  EXPECT_THAT(publish(3, absl::Milliseconds(100)),
              Fails(kDeadlineExceeded, "version 1 was still being fetched"));
  reader.Resume();
  EXPECT_OK(publish(3, kLongWait));
  reader.Await();
}

TEST_P(Conformance, FrozenReaderHoldsUpATrainerOnlyForItsGrace) {
  if (IsEmulated() || !GetParam().eager) GTEST_SKIP() << "it waits 10 s, which once is enough";
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& reader = AddPeer(kB, [&] {
    const TrappedRows out;
    EXPECT_FALSE(session().Fetch("policy", {{"w", out.view()}}, {.version = 1}).Wait().ok());
    // A reader that copies for itself goes on until it hears that the memory was taken back.
    if (GetParam().transport == Transport::kTcp) EXPECT_FALSE(out.Has(2) || out.Has(3));
    SignalTest();
  });
  Start();
  Data weights(kHuge);
  std::list<Publication> published;
  for (uint8_t version = 1; version <= 3; ++version) {
    std::fill(weights.begin(), weights.end(), version);
    published.push_back(
        Must(session().Publish("policy", {{"w", Rows(weights)}}, {.version = version, .keep = 1})));
    if (version == 1) reader.AwaitFrozen();
  }
  reader.Resume();
  reader.Await();
}

TEST_P(Conformance, FetchFailsIfBorrowedTensorsChangeWhileTheyAreRead) {
  if (IsEmulated()) GTEST_SKIP() << "it moves more than the emulator can in good time";
  master_options_.heartbeat_interval = absl::Minutes(10);
  constexpr int64_t kRows = 6 << 10;  // So few that all are asked for at once.
  PeerProcess& reader = AddPeer(kB, [&] {
    const TrappedRows out;
    TensorView some = out.view();
    some.shape[0] = kRows;
    EXPECT_THAT(session().Fetch("policy", {{"w", some}}, {}).Wait(),
                Fails(kFailedPrecondition, kA, "has changed \"w\""));
    SignalTest();
  });
  Start();
  Data weights(kRows * kRow, 1);
  const Publication published =
      Must(session().Publish("policy", {{"w", Rows(weights)}}, {.copy = false}));
  reader.AwaitFrozen();
  ABSL_ANNOTATE_IGNORE_WRITES_BEGIN();
  std::fill(weights.begin(), weights.end(), 2);
  ABSL_ANNOTATE_IGNORE_WRITES_END();
  reader.Resume();
  reader.Await();
}

TEST_P(Conformance, RetiringWaitsForAFetchUnderWayAndAdmitsNoOther) {
  if (IsEmulated()) GTEST_SKIP() << "it moves more than the emulator can in good time";
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& reader = AddPeer(kB, [&] {
    const TrappedRows out;
    EXPECT_OK(session().Fetch("policy", {{"w", out.view()}}, {}).Wait());
    EXPECT_FALSE(out.Has(2));
    SignalTest();
  });
  Start();
  Data weights(kHuge, 1);
  const Publication published =
      Must(session().Publish("policy", {{"w", Rows(weights)}}, {.copy = false}));
  reader.AwaitFrozen();
  std::jthread trainer([&] {
    EXPECT_EQ(published.Retire(), 0);
    std::fill(weights.begin(), weights.end(), 2);
  });
  EXPECT_TRUE(Eventually([&] { return published.retired(); }));
  EXPECT_THAT(session().Fetch("policy", {.version = 0}).Wait(), Fails(kAborted, "retired"));
  reader.Resume();
  reader.Await();
}

}  // namespace
}  // namespace tensorferry
