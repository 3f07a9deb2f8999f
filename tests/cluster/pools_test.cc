// What pools accept and refuse, and how leases end.

#include <future>

#include "tests/cluster/local_cluster.h"

namespace tensorferry {
namespace {

constexpr int64_t kBlocks = 8;
constexpr int64_t kBlock = 100;

class Pools : public LocalCluster {
 protected:
  static TensorGroup Layer(Data& data) {
    return {{"k", TensorView(data.data(), {std::ssize(data) / kBlock, kBlock})}};
  }
  Data BlockOfCache(int64_t block) const {
    return {cache_.begin() + block * kBlock, cache_.begin() + (block + 1) * kBlock};
  }
  void Expose(const ExposeOptions& options = {}) {
    pool_.reset();
    pool_ = Must(a_.Expose("kv", Layer(cache_), options));
    remote_ = Must(b_.Open("kv", "a/0"));
  }
  Pool& pool() { return pool_.value(); }
  RemotePool& remote() { return remote_.value(); }
  absl::Status Read(const Blocks& blocks, const BlockOptions& options = {}) {
    return remote().Read(blocks, Layer(out_), options).Wait();
  }

  Data cache_ = Pattern(kBlocks * kBlock, 1);
  Data out_ = Data(kBlock);
  Worker owner_ = StartWorker("a/0");
  Worker reader_ = StartWorker("b/0");
  Session a_ = Must(owner_.Join("s"));
  Session b_ = Must(reader_.Join("s"));
  std::optional<Pool> pool_;
  std::optional<RemotePool> remote_;
};

TEST_F(Pools, BadReadsAreRefusedByCauseAndTouchNothing) {
  Expose();
  const std::string ticket = Must(pool().Lease({2, 3})).ticket();
  EXPECT_THAT(Read({}), Fails(kInvalidArgument, "ticket or an index"));
  EXPECT_THAT(Read({.index = {{kBlocks}}}), Fails(kInvalidArgument, "\"kv\"", "no block 8"));
  EXPECT_THAT(Read({.index = {{-1}}}), Fails(kInvalidArgument, "no block -1"));
  EXPECT_THAT(Read({.index = {{INT64_MIN}}}), Fails(kInvalidArgument, "no block"));
  EXPECT_THAT(Read({.index = {{0}}, .local_index = {{1}}}),
              Fails(kInvalidArgument, "caller's", "no block 1"));
  EXPECT_THAT(Read({.index = {{0, 1}}, .local_index = {{0, 0}}}), Fails(kInvalidArgument, "twice"));
  EXPECT_THAT(Read({.index = {{0, 1}}, .local_index = {{0}}}),
              Fails(kInvalidArgument, "2 of the owner's"));
  EXPECT_THAT(Read({.ticket = ticket}), Fails(kInvalidArgument, "lease has 2 blocks"));
  EXPECT_THAT(Read({.ticket = ticket, .index = {{4}}}),
              Fails(kInvalidArgument, "not in the lease"));
  EXPECT_THAT(Read({.ticket = "soon"}), Fails(kInvalidArgument, "\"soon\" is not"));
  EXPECT_THAT(Read({.index = {{0}}, .slices = {{1, 0, 101}}}), Fails(kInvalidArgument, "0:101"));
  EXPECT_THAT(Read({.index = {{0}}, .slices = {{0, 0, 1}}}),
              Fails(kInvalidArgument, "counts blocks"));
  EXPECT_THAT(Read({.index = {{0}}, .slices = {{1, 0, 50}}}),
              Fails(kInvalidArgument, "uint8[8,50]", "uint8[1,100]"));
  EXPECT_THAT(remote().Read({.index = {{0}}}, {{"v", Layer(out_)[0].second}}).Wait(),
              Fails(kNotFound, "\"v\"", "\"k\""));
  EXPECT_EQ(out_, Data(kBlock));
  // None of them used up the lease.
  EXPECT_OK(Read({.ticket = " " + ticket + "\n", .index = {{3}}}));
  EXPECT_EQ(out_, BlockOfCache(3));
}

TEST_F(Pools, WritesAndReadsByIndexNeedTheOwnersConsent) {
  const Data before = cache_;
  Expose();
  EXPECT_THAT(remote().Write({.index = {{0}}}, Layer(out_)).Wait(),
              Fails(kPermissionDenied, "read-only"));
  const RemotePool closed = remote();
  Expose({.writable = true, .require_lease = true});
  EXPECT_THAT(closed.Write({.index = {{0}}}, Layer(out_)).Wait(), Fails(kAborted, "stale"));
  EXPECT_THAT(Read({.index = {{0}}}), Fails(kPermissionDenied, "ticket"));
  EXPECT_THAT(remote().Write({.index = {{0}}}, Layer(out_)).Wait(),
              Fails(kPermissionDenied, "ticket"));
  const BlockLease lease = Must(pool().Lease({5}));
  EXPECT_THAT(remote().Write({.ticket = lease.ticket(), .index = {{6}}}, Layer(out_)).Wait(),
              Fails(kInvalidArgument));
  EXPECT_EQ(Unwatched([&] { return cache_; }), before);
  EXPECT_OK(remote().Write({.ticket = lease.ticket()}, Layer(out_)).Wait());
  EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
  EXPECT_EQ(BlockOfCache(5), out_);
}

TEST_F(Pools, BlocksMoveWithinOneTensorOnlyIfApart) {
  Expose();
  EXPECT_THAT(remote().Read({.index = {{0, 1}}, .local_index = {{1, 2}}}, Layer(cache_)).Wait(),
              Fails(kInvalidArgument, "block 1 would be both"));
  EXPECT_OK(remote().Read({.index = {{0, 1}}, .local_index = {{2, 3}}}, Layer(cache_)).Wait());
  EXPECT_EQ(BlockOfCache(3), BlockOfCache(1));
}

TEST_F(Pools, OtherViewsOfThePoolAreComparedByAddress) {
  Expose({.writable = true});
  const Data before = cache_;
  const auto from = [&](int64_t byte) -> TensorGroup {
    return {{"k", TensorView(&cache_[byte], {3, kBlock})}};
  };
  const auto overlaps = Fails(kInvalidArgument, "both read and written");
  const BlockLease lease = Must(pool().Lease({0, 1, 2}));
  EXPECT_THAT(remote().Read({.ticket = lease.ticket()}, from(kBlock)).Wait(), overlaps);
  EXPECT_THAT(remote().Read({.index = {{0, 1, 2}}}, from(3 * kBlock - 1)).Wait(), overlaps);
  EXPECT_THAT(remote().Write({.index = {{5, 6, 7}}}, from(2 * kBlock + 1)).Wait(), overlaps);
  const TensorGroup transposed = {
      {"k", TensorView(cache_.data(), {kBlocks, kBlock}, {1, kBlocks})}};
  EXPECT_THAT(remote().Read({.index = {{7}}}, transposed).Wait(), overlaps);
  EXPECT_EQ(cache_, before);

  EXPECT_OK(remote().Read({.index = {{0, 1, 2}}}, from(3 * kBlock)).Wait());
  for (int64_t block : {0, 1, 2}) EXPECT_EQ(BlockOfCache(block + 3), BlockOfCache(block));
}

TEST_F(Pools, LayersThatChangePlacesOverlap) {
  Data values = Pattern(kBlocks * kBlock, 2);
  const auto layers = [](Data& k, Data& v) -> TensorGroup {
    return {{"k", TensorView(k.data(), {kBlocks, kBlock})},
            {"v", TensorView(v.data(), {kBlocks, kBlock})}};
  };
  const Pool both = Must(a_.Expose("both", layers(cache_, values)));
  RemotePool opened = Must(b_.Open("both", "a/0"));
  EXPECT_THAT(opened.Read({.index = {{0}}}, layers(values, cache_)).Wait(),
              Fails(kInvalidArgument, "both read and written"));
  EXPECT_OK(opened.Read({.index = {{1}}}, layers(values, cache_)).Wait());
  EXPECT_TRUE(std::equal(values.begin(), values.begin() + kBlock, cache_.begin() + kBlock));
}

TEST_F(Pools, LeaseThatAnotherHasTakenOverOutlivesItsFirstReader) {
  Expose();
  const BlockLease lease = Must(pool().Lease({1}));
  const BlockLease witness = Must(pool().Lease({2}));
  Worker worker = StartWorker("c/0");
  Session first = Must(worker.Join("s"));
  for (const BlockLease& each : {lease, witness})
    EXPECT_OK(Must(first.Open("kv", "a/0")).Claim(each.ticket()));
  EXPECT_OK(remote().Claim(lease.ticket()));
  first.Leave();
  EXPECT_EQ(Must(witness.Returned().Wait()), LeaseEnd::kReaderDied);
  EXPECT_OK(Read({.ticket = lease.ticket()}));
  EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
}

TEST_F(Pools, FailedNoticeKeepsTheLeaseAndSaysThatTheBlocksMoved) {
  Expose();
  const BlockLease lease = Must(pool().Lease({1}));
  a_.AbortStep(0, absl::AbortedError("over"));
  EXPECT_THAT(Read({.ticket = lease.ticket()}, {.notice = "done"}),
              Fails(kAborted, "blocks moved"));
  EXPECT_EQ(out_, BlockOfCache(1));
  EXPECT_FALSE(lease.Returned().done());
}

TEST_F(Pools, LeaseEndsOnceAndSaysHow) {
  Expose();
  const BlockLease released = Must(pool().Lease({1}));
  EXPECT_OK(Read({.ticket = released.ticket()}, {.release = false}));
  EXPECT_FALSE(released.Returned().done());
  EXPECT_OK(Read({.ticket = released.ticket()}));
  EXPECT_TRUE(released.Returned().done());
  released.Revoke();
  EXPECT_EQ(Must(released.Returned().Wait()), LeaseEnd::kReleased);
  EXPECT_THAT(Read({.ticket = released.ticket()}), Fails(kAborted, "released"));
  EXPECT_OK(remote().Release(released.ticket()));

  const BlockLease expired = Must(pool().Lease({1}, {.ttl = absl::Milliseconds(1)}));
  EXPECT_EQ(Must(expired.Returned().Wait()), LeaseEnd::kExpired);
  EXPECT_THAT(remote().Claim(expired.ticket()), Fails(kAborted, "expired"));

  const BlockLease left = Must(pool().Lease({1}));
  EXPECT_OK(remote().Claim(left.ticket()));
  b_.Leave();
  EXPECT_EQ(Must(left.Returned().Wait()), LeaseEnd::kReaderDied);
  EXPECT_THAT(Read({.index = {{0}}}), Fails(kCancelled, "left the session"));

  const BlockLease revoked = Must(pool().Lease({1}));
  pool().Close();
  EXPECT_EQ(Must(revoked.Returned().Wait(absl::ZeroDuration())), LeaseEnd::kRevoked);
  EXPECT_THAT(pool().Lease({1}), Fails(kFailedPrecondition, "closed"));
}

TEST_F(Pools, LeaseForTwoWaitsForTwoDifferentWorkers) {
  Expose();
  const BlockLease lease = Must(pool().Lease({1}, {.readers = 2}));
  EXPECT_OK(Read({.ticket = lease.ticket()}));
  EXPECT_OK(remote().Release(lease.ticket()));
  EXPECT_THAT(Read({.ticket = lease.ticket()}), Fails(kAborted, "this worker has released"));
  EXPECT_FALSE(lease.Returned().done());
  // The owner may be a reader too.
  EXPECT_OK(Must(a_.Open("kv", "a/0")).Read({.ticket = lease.ticket()}, Layer(out_)).Wait());
  EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
}

TEST_F(Pools, OwnerIsToldOfItsMistakes) {
  EXPECT_THAT(a_.Expose("kv", {}), Fails(kInvalidArgument, "no tensors"));
  EXPECT_THAT(a_.Expose("kv", Layer(cache_), {.block_dim = 2}),
              Fails(kInvalidArgument, "\"k\"", "block_dim"));
  EXPECT_THAT(a_.Expose("kv", {{"", View(std::as_const(cache_))}}, {.writable = true}),
              Fails(kInvalidArgument, "read-only"));
  Expose();
  EXPECT_THAT(a_.Expose("kv", Layer(cache_)), Fails(kAlreadyExists, "\"kv\""));
  EXPECT_OK(Read({.index = {{0}}}));
  EXPECT_THAT(pool().Lease({kBlocks}), Fails(kInvalidArgument, "no block 8"));
  EXPECT_THAT(pool().Lease({0}, {.ttl = absl::ZeroDuration()}), Fails(kInvalidArgument, "ttl"));
  EXPECT_THAT(pool().Lease({0}, {.readers = 0}), Fails(kInvalidArgument, "readers"));
}

TEST_F(Pools, OpenWaitsForThePoolAndNamesItAtTheDeadline) {
  EXPECT_THAT(b_.Open("kv", "a/0", {absl::Milliseconds(200)}),
              Fails(kDeadlineExceeded, "\"kv\"", "job:a"));
  auto opened = std::async([&] { return b_.Open("kv", "a/0"); });
  ExpectTransfer(b_, "a/0", a_, 9);
  Expose();
  EXPECT_EQ(Must(opened.get()).layers().at(0).shape, Dims({kBlocks, kBlock}));
}

TEST_F(Pools, ReadsPassUnreceivedMessagesAndNeedNoMaster) {
  const Data filler(60'000);
  std::vector<Future<void>> unreceived(2000);
  for (Future<void>& sent : unreceived) sent = b_.Send("x", View(filler), {.to = "a/0"});
  Expose();
  master_.Stop();
  EXPECT_OK(Read({.ticket = Must(pool().Lease({7})).ticket()}));
  EXPECT_EQ(out_, BlockOfCache(7));
  EXPECT_FALSE(unreceived.back().done());
}

TEST_F(Pools, DrainingOwnerServesItsLeasesAndNothingElse) {
  Expose();
  const BlockLease lease = Must(pool().Lease({4}, {.ttl = kLongWait}));
  owner_.Shutdown();
  EXPECT_TRUE(Eventually([&] { return absl::IsUnavailable(Read({.index = {{0}}})); }));
  EXPECT_OK(Read({.ticket = lease.ticket()}));
  EXPECT_EQ(out_, BlockOfCache(4));
  EXPECT_TRUE(owner_.AwaitStop(kLongWait));
  EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
}

}  // namespace
}  // namespace tensorferry
