// Blocks and leases between processes, some of which freeze or die.

#include <numeric>

#include "absl/strings/match.h"

#include "tests/conformance/trapped.h"

namespace tensorferry {
namespace {

std::vector<int64_t> FirstBlocks(int64_t count) {
  std::vector<int64_t> index(count);
  std::iota(index.begin(), index.end(), 0);
  return index;
}

TensorGroup Layer(const TensorView& view) { return {{"", view}}; }

void Tell(Session& session, const char* to, const std::string& text) {
  EXPECT_OK(session.Send("told", TensorGroup(), {.to = to, .meta = text}).Wait());
}

std::string Hear(Session& session) {
  return Must(session.Recv("told", {.source = kAny}).Wait()).meta;
}

TEST_P(Conformance, ScatteredBlocksMoveInOneCallAndLeaveTheGapsAlone) {
  const int64_t count = IsEmulated() ? 1000 : 20'000;
  std::mt19937 random(1);
  std::vector<int64_t> theirs = FirstBlocks(2 * count);
  std::vector<int64_t> ours = theirs;
  for (std::vector<int64_t>* index : {&theirs, &ours}) {
    std::shuffle(index->begin(), index->end(), random);
    index->resize(count);
  }
  const auto copy_blocks = [](const Data& from, const auto& from_index, Data to,
                              const auto& index) {
    for (size_t i = 0; i < index.size(); ++i) {
      std::memcpy(&to[index[i] * kRow], &from[from_index[i] * kRow], kRow);
    }
    return to;
  };
  Data cache = Pattern(2 * count * kRow, 1);
  Data local = Pattern(2 * count * kRow, 2);
  const Data fresh = Pattern(2 * count * kRow, 3);
  AddPeer(kB, [&] {
    const Data expected = copy_blocks(fresh, ours, cache, theirs);
    const Pool pool = Must(session().Expose("kv", Layer(Rows(cache)), {.writable = true}));
    EXPECT_EQ(Must(session().Recv("written", {.source = kA}).Wait()).meta, "request 7");
    EXPECT_TRUE(cache == expected);
  });
  Start();
  const RemotePool remote = Must(session().Open("kv", kB));
  const Blocks blocks{.index = theirs, .local_index = ours};
  const Data expected = copy_blocks(cache, theirs, local, ours);
  ASSERT_OK(remote.Read(blocks, Layer(Rows(local))).Wait());
  EXPECT_TRUE(local == expected);
  local = fresh;
  EXPECT_OK(
      remote.Write(blocks, Layer(Rows(local)), {.notice = "written", .meta = "request 7"}).Wait());
}

TEST_P(Conformance, EveryWriteIsInPlaceTheMomentItIsOk) {
  const int writes = IsEmulated() ? 4 : 400;
  constexpr int64_t kSize = 2'400'000;
  const auto block = [](Data& data) { return Layer({data.data(), {1, kSize}}); };
  // The owner is told outside the product, so that no later message can wait for the bytes.
  PeerProcess& owner = AddPeer(kB, [&] {
    Data memory(kSize);
    const Pool pool = Must(session().Expose("kv", block(memory), {.writable = true}));
    const std::array expected = {Pattern(kSize, 0), Pattern(kSize, 1)};
    for (int i = 0; i < writes; ++i) {
      AwaitTest();
      ASSERT_TRUE(Unwatched([&] { return memory == expected.at(i % 2); })) << "write " << i;
      SignalTest();
    }
  });
  Start();
  const RemotePool remote = Must(session().Open("kv", kB));
  std::array sources = {Pattern(kSize, 0), Pattern(kSize, 1)};
  const std::array prepared = {Must(remote.PrepareWrite({.index = {{0}}}, block(sources[0]))),
                               Must(remote.PrepareWrite({.index = {{0}}}, block(sources[1])))};
  for (int i = 0; i < writes; ++i) {
    ASSERT_OK(prepared.at(i % 2).Run().Wait());
    owner.Signal();
    owner.Await();
  }
}

TEST_P(Conformance, ClaimedLeaseOutlastsLoadAndExpiresOnceItsReaderFreezes) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  const absl::Duration ttl = absl::Seconds(IsEmulated() ? 4 : 1);
  const int64_t blocks = IsEmulated() ? 256 : 8192;
  PeerProcess& reader = AddPeer(kB, [&] {
    const RemotePool remote = Must(session().Open("kv", kA));
    Data out(blocks * kRow);
    ASSERT_OK(session().PathTo(kA));
    SignalTest();
    const std::string ticket = Hear(session());
    ASSERT_OK(remote.Claim(ticket));
    const auto spin = [](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
      }
    };
    {
      const std::array<std::jthread, 2> load = {std::jthread(spin), std::jthread(spin)};
      for (const Instant end = After(2 * ttl); Now() < end;) {
        ASSERT_OK(remote.Read({.ticket = ticket}, Layer(Rows(out)), {.release = false}).Wait());
      }
    }
    SignalTest();
    AwaitTest();
    EXPECT_THAT(remote.Read({.ticket = ticket}, Layer(Rows(out))).Wait(),
                Fails(kAborted, "expired"));
    EXPECT_TRUE(out == Data(out.size(), 1));
    SignalTest();
  });
  Start();
  Data cache(blocks * kRow, 1);
  Pool pool = Must(session().Expose("kv", Layer(Rows(cache))));
  reader.Await();
  const BlockLease lease = Must(pool.Lease(FirstBlocks(blocks), {.ttl = ttl}));
  const Future<LeaseEnd> returned = lease.Returned();
  Tell(session(), kB, lease.ticket());
  reader.Await();
  EXPECT_FALSE(returned.done());
  reader.Freeze();
  EXPECT_EQ(Must(returned.Wait()), LeaseEnd::kExpired);
  std::fill(cache.begin(), cache.end(), 2);
  reader.Resume();
  reader.Signal();
  reader.Await();
}

TEST_P(Conformance, RevokedBlocksReturnDespiteAFrozenReaderWhoseReadThenFails) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& reader = AddPeer(kB, [&] {
    const RemotePool remote = Must(session().Open("kv", kA));
    const TrappedDestination destination;
    // Runs this short are written by this CPU on every transport, so the trap springs.
    std::vector<int64_t> backwards = FirstBlocks(kHuge / kRow);
    std::reverse(backwards.begin(), backwards.begin() + 2048);
    for (size_t i = 2048; i + 1 < backwards.size(); i += 2)
      std::swap(backwards[i], backwards[i + 1]);
    EXPECT_FALSE(
        remote
            .Read({.ticket = Hear(session()), .local_index = backwards}, Layer(destination.view()))
            .Wait()
            .ok());
    const auto* bytes = static_cast<const uint8_t*>(destination.view().data);
    EXPECT_EQ(CountBytes(bytes, kHuge, 2), 0);
    SignalTest();
  });
  Start();
  Data cache(kHuge, 1);
  Pool pool = Must(session().Expose("kv", Layer(Rows(cache))));
  const BlockLease lease = Must(pool.Lease(FirstBlocks(kHuge / kRow), {.ttl = kLongWait}));
  const Future<void> told =
      session().Send("told", TensorGroup(), {.to = kB, .meta = lease.ticket()});
  reader.AwaitFrozen();
  lease.Revoke();
  EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kRevoked);
  std::fill(cache.begin(), cache.end(), 2);
  reader.Resume();
  reader.Await();
}

TEST_P(Conformance, WriteThatOutlivesItsLeaseNeverLandsAfterTheBlocksReturn) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& writer = AddPeer(kB, [&] {
    const RemotePool remote = Must(session().Open("kv", kA));
    const TrappedSource source;
    const std::string ticket = Hear(session());
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_THAT(remote.Write({.ticket = ticket}, Layer(source.view())).Wait(),
                  Fails(kAborted, "revoked"));
    }
    SignalTest();
  });
  Start();
  Data cache(kHuge, 1);
  Pool pool = Must(session().Expose("kv", Layer(Rows(cache)), {.writable = true}));
  const BlockLease lease = Must(pool.Lease(FirstBlocks(kHuge / kRow), {.ttl = 10 * kLongWait}));
  const Future<void> told =
      session().Send("told", TensorGroup(), {.to = kB, .meta = lease.ticket()});
  writer.AwaitFrozen();
  lease.Revoke();
  EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kRevoked);
  std::fill(cache.begin(), cache.end(), 0xab);
  writer.Resume();
  writer.Await();
  EXPECT_TRUE(cache == Data(kHuge, 0xab));
}

TEST_P(Conformance, ReadCancelledWhileTheOwnerIsFrozenIsNeverWrittenAgain) {
  PeerProcess& owner = AddPeer(kB, [&] {
    const TrappedSource source;
    const Pool pool = Must(session().Expose("kv", Layer(source.view())));
    Sync(kA);
  });
  Start();
  Data out(kHuge, 1);
  const Future<void> read =
      Must(session().Open("kv", kB)).Read({.index = FirstBlocks(kHuge / kRow)}, Layer(Rows(out)));
  owner.AwaitFrozen();
  read.Cancel();
  EXPECT_THAT(read.Wait(), Fails(kCancelled));
  std::fill(out.begin(), out.end(), 0xab);
  owner.Resume();
  Sync(kB);
  EXPECT_TRUE(out == Data(kHuge, 0xab));
}

TEST_P(Conformance, WriteThatFailsSaysIfItMayStillLand) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& owner = AddPeer(kB, [&] {
    Data cache(1);
    const Pool pool = Must(session().Expose("kv", Layer(View(cache)), {.writable = true}));
    AwaitTest();
    EXPECT_EQ(Hear(session()) == "may land", cache[0] == 7);
  });
  Start();
  const RemotePool remote = Must(session().Open("kv", kB));
  Data block = {7};
  owner.Freeze();
  const absl::Status status =
      remote.Write({.index = {{0}}}, Layer(View(block)), {.timeout = absl::Milliseconds(50)})
          .Wait();
  EXPECT_THAT(status, Fails(kDeadlineExceeded));
  owner.Resume();
  ASSERT_OK(session().Open("kv", kB));
  owner.Signal();
  Tell(session(), kB, absl::StrContains(status.message(), "may have landed") ? "may land" : "");
}

TEST_P(Conformance, LeaseReturnsWhenItsReaderIsKilled) {
  ShortenHeartbeats();
  PeerProcess& reader = AddPeer(kB, [&] {
    EXPECT_OK(Must(session().Open("kv", kA)).Claim(Hear(session())));
    SignalTest();
  });
  Start();
  Data cache(kRow);
  Pool pool = Must(session().Expose("kv", Layer(Rows(cache))));
  const BlockLease lease = Must(pool.Lease({0}, {.ttl = absl::InfiniteDuration()}));
  const BlockLease unclaimed = Must(pool.Lease({0}, {.ttl = absl::InfiniteDuration()}));
  Tell(session(), kB, lease.ticket());
  reader.Await();
  reader.Kill();
  EXPECT_EQ(Must(lease.Returned().Wait(kLongWait)), LeaseEnd::kReaderDied);
  EXPECT_FALSE(unclaimed.Returned().done());
}

TEST_P(Conformance, HandlesAndTicketsOfAReplacedOwnerAreStale) {
  ShortenHeartbeats();
  PeerProcess& owner = AddPeer(kB, [&] {
    Data cache = Pattern(kRow, 1);
    Pool pool = Must(session().Expose("kv", Layer(Rows(cache))));
    const BlockLease lease = Must(pool.Lease({0}, {.ttl = kLongWait}));
    Tell(session(), kA, lease.ticket());
    EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
  });
  Start();
  const std::string old_ticket = Hear(session());
  const RemotePool old_handle = Must(session().Open("kv", kB));
  Data out(kRow);
  owner.Kill();
  EXPECT_THAT(old_handle.Read({.ticket = old_ticket}, Layer(Rows(out))).Wait(),
              Fails(kUnavailable, kB));
  owner.Launch(master().address());
  const std::string ticket = Hear(session());
  const RemotePool handle = Must(session().Open("kv", kB));
  EXPECT_THAT(old_handle.Read({.index = {{0}}}, Layer(Rows(out))).Wait(), Fails(kAborted, "stale"));
  EXPECT_THAT(handle.Read({.ticket = old_ticket}, Layer(Rows(out))).Wait(),
              Fails(kAborted, "stale"));
  EXPECT_TRUE(out == Data(kRow));
  EXPECT_OK(handle.Read({.ticket = ticket}, Layer(Rows(out))).Wait());
  EXPECT_TRUE(out == Pattern(kRow, 1));
}

}  // namespace
}  // namespace tensorferry
