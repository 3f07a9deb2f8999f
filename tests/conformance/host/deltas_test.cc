// Deltas between processes, some of which freeze or die.

#include "tests/conformance/trapped.h"
#include "tests/support/sparse_changes.h"

namespace tensorferry {
namespace {

constexpr int64_t kDeltaRows = 300;
constexpr int64_t kDeltaSize = kDeltaRows * kRow;

Publication PublishSparseVersion(Session& session, int version, std::optional<int> keep = 2) {
  Data weights = SparseVersion(kDeltaSize, version);
  return Must(
      session.Publish("policy", {{"w", Rows(weights)}}, {.version = version, .keep = keep}));
}

TEST_P(Conformance, DeltasOfTwoTrainersReachTheColumnsOfAReaderThatSkipsVersions) {
  const auto train = [&](int64_t first, int64_t count) {
    for (int version = 0; version <= 4; ++version) {
      Data whole = SparseVersion(kDeltaSize, version);
      const Shard rows({&whole[first * kRow], {count, kRow}}, {first, 0}, {kDeltaRows, kRow});
      const Publication published =
          Must(session().Publish("policy", {{"w", rows}}, {.version = version, .publishers = 2}));
      if (version < 2 || version == 4) EXPECT_OK(published.WaitFetched(1));
      published.Retire();
    }
  };
  AddPeer(kB, [&] { train(0, 100); });
  AddPeer(kC, [&] { train(100, kDeltaRows - 100); });
  Start();
  Data out(kDeltaSize);
  const ShardGroup columns = {
      {"w", Shard({&out[17], {kDeltaRows, 3000}, {kRow, 1}}, {0, 17}, {kDeltaRows, kRow})}};
  for (const int version : {0, 1, 4}) {
    const Fetched got =
        Must(Must(session().Prefetch("policy", columns, {.version = version}).Wait()).Apply());
    EXPECT_EQ(got.bytes_received<kDeltaSize / 20, version> 0) << got.bytes_received;
    Data expected = SparseVersion(kDeltaSize, version);
    for (int64_t at = 0; at < kDeltaSize; ++at) {
      if (at % kRow < 17 || at % kRow >= 3017) expected[at] = 0;
    }
    ASSERT_TRUE(out == expected) << version;
  }
}

TEST_P(Conformance, FetchTakesADeltaOnTcpAndRepairsWhatWasChanged) {
  if (GetParam().transport == Transport::kRdma) GTEST_SKIP() << "its ports' rate decides there";
  AddPeer(kB, [&] {
    for (int version = 0; version <= 2; ++version) {
      const Publication published = PublishSparseVersion(session(), version);
      EXPECT_OK(published.WaitFetched(1));
      published.Retire();
    }
  });
  Start();
  Data out(kDeltaSize);
  for (int version = 0; version <= 2; ++version) {
    if (version == 2) out[kDeltaSize / 2] ^= 1;
    const uint64_t received =
        Must(session().Fetch("policy", {{"w", Rows(out)}}, {.version = version}).Wait())
            .bytes_received;
    ASSERT_TRUE(out == SparseVersion(kDeltaSize, version));
    if (version == 0 || GetParam().transport != Transport::kTcp) {
      EXPECT_EQ(received, kDeltaSize);
    } else {
      EXPECT_EQ(received / (64 << 10), version - 1) << received;
    }
  }
}

TEST_P(Conformance, DeltaComesFromTheTrainerWhenTheRelayThatIsAskedDies) {
  if (GetParam().transport != Transport::kTcp) GTEST_SKIP() << "only TCP is sure to take deltas";
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& relay = AddPeer(kB, [&] {
    Data out(kDeltaSize);
    std::vector<Fetched> served;
    for (int version = 0; version <= 1; ++version) {
      served.push_back(
          Must(session()
                   .Fetch("policy", {{"w", Rows(out)}}, {.version = version, .serve = true})
                   .Wait()));
      SignalTest();
      AwaitTest();
    }
  });
  PeerProcess& trainer = AddPeer(kC, [&] {
    const Publication first = PublishSparseVersion(session(), 0);
    EXPECT_OK(first.WaitFetched(2));
    const Publication second = PublishSparseVersion(session(), 1);
    AwaitTest();
  });
  Start();
  Data out(kDeltaSize);
  relay.Await();
  ASSERT_OK(session().Fetch("policy", {{"w", Rows(out)}}, {.version = 0}).Wait());
  relay.Signal();
  relay.Await();
  relay.Freeze();
  // A reader that serves goes to the last one before it.
  const Future<Fetched> fetch =
      session().Fetch("policy", {{"w", Rows(out)}}, {.version = 1, .serve = true});
  EXPECT_THAT(fetch.Wait(absl::Milliseconds(100)), Fails(kDeadlineExceeded));
  relay.Kill();
  EXPECT_LT(Must(fetch.Wait()).bytes_received, kDeltaSize / 20);
  EXPECT_TRUE(out == SparseVersion(kDeltaSize, 1));
  trainer.Signal();
}

TEST_P(Conformance, UpdateIsAppliedAfterItsTrainerHasDiedButNotOverChangedMemory) {
  PeerProcess& trainer = AddPeer(kB, [&] {
    const Publication first = PublishSparseVersion(session(), 0);
    EXPECT_OK(first.WaitFetched(1));
    const Publication second = PublishSparseVersion(session(), 1, /*keep=*/1);
    AwaitTest();
  });
  Start();
  Data out(kDeltaSize);
  ASSERT_OK(session().Fetch("policy", {{"w", Rows(out)}}, {.version = 0}).Wait());
  const Update update = Must(
      session().Prefetch("policy", {{"w", Rows(out)}}, {.version = 1, .staging_limit = 0}).Wait());
  trainer.Kill();
  out.back() ^= 1;
  EXPECT_THAT(update.Apply(), Fails(kFailedPrecondition, "\"w\" has changed"));
  out.back() ^= 1;
  ASSERT_TRUE(out == SparseVersion(kDeltaSize, 0));
  EXPECT_EQ(Must(update.Apply()).version, 1);
  EXPECT_TRUE(out == SparseVersion(kDeltaSize, 1));
  EXPECT_THAT(update.Apply(), Fails(kFailedPrecondition, "applied already"));
}

TEST_P(Conformance, StreamHoldsItsVersionUntilTheLastTensorIsTaken) {
  PeerProcess& trainer = AddPeer(kB, [&] {
    std::vector<Data> layers;
    ShardGroup shards;
    for (int i = 0; i < 4; ++i) {
      shards.emplace_back(std::to_string(i), Rows(layers.emplace_back(Pattern(32 * kRow, i))));
    }
    const Publication published = Must(session().Publish("policy", shards, {.copy = false}));
    AwaitTest();
    EXPECT_THAT(published.WaitFetched(1, {absl::Milliseconds(50)}), Fails(kDeadlineExceeded));
    std::jthread retiring([&] { EXPECT_EQ(published.Retire(), 0); });
    EXPECT_TRUE(Eventually([&] { return published.retired(); }));
    SignalTest();
  });
  Start();
  EXPECT_EQ(Must(session().Inspect("policy")).tensors.at(3).shape, Dims({32, kRow}));
  const TensorStream stream = Must(session().Stream("policy", {.buffer_size = 1}));
  for (int i = 0; i < 4; ++i) {
    const auto [name, tensor] = Must(stream.Next()).value();
    EXPECT_EQ(name, std::to_string(i));
    EXPECT_TRUE(BytesOf(tensor) == Pattern(32 * kRow, i));
    if (i > 0) continue;
    trainer.Signal();
    trainer.Await();
  }
  EXPECT_FALSE(Must(stream.Next()).has_value());
}

}  // namespace
}  // namespace tensorferry
