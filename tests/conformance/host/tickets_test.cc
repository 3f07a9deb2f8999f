// Tickets made in advance, and the futures of pools, with peers that freeze or die.

#include "tests/conformance/trapped.h"

namespace tensorferry {
namespace {

TensorGroup RowsOf(Data& data) { return {{"", Rows(data)}}; }

// An owner serves one peer's calls in order, so after this it has those that began before.
void AwaitEarlierCalls(Session& session, const char* owner) {
  EXPECT_OK(session.Open("kv", owner));
}

void GiveTicket(Session& session, const std::string& ticket) {
  EXPECT_OK(session.Send("ticket", TensorGroup(), {.to = kB, .meta = ticket}).Wait());
}

std::string TakeTicket(Session& session) {
  return Must(session.Recv("ticket", {.source = kA}).Wait()).meta;
}

TEST_P(Conformance, CallsThatComeBeforeTheirLeaseWaitForItAndLaterOnesFail) {
  constexpr int64_t kSize = 256 * kRow;
  const auto block = [](Data& data) { return TensorGroup{{"", {data.data(), {1, kSize}}}}; };
  PeerProcess& peer = AddPeer(kB, [&] {
    const RemotePool remote = Must(session().OpenAsync("kv", kA).Wait());
    const std::string to_read = TakeTicket(session());
    const std::string to_write = TakeTicket(session());
    Data out(kSize);
    Data in = Pattern(kSize, 3);
    const Future<void> claim = remote.ClaimAsync(to_read);
    const Future<void> read = remote.Read({.ticket = to_read}, block(out));
    const Future<void> write = remote.Write({.ticket = to_write}, block(in));
    AwaitEarlierCalls(session(), kA);
    EXPECT_FALSE(claim.done() || read.done() || write.done());
    SignalTest();
    for (const Future<void>* call : {&claim, &read, &write}) EXPECT_OK(call->Wait());
    EXPECT_TRUE(out == Pattern(kSize, 2));
    AwaitTest();
    EXPECT_THAT(remote.Read({.ticket = to_read}, block(out)).Wait(), Fails(kAborted, "released"));
    EXPECT_THAT(remote.Write({.ticket = to_write}, block(in)).Wait(), Fails(kAborted, "released"));
    SignalTest();
  });
  Start();
  Data cache = Pattern(kSize, 1);
  Pool pool = Must(session().Expose("kv", block(cache), {.writable = true}));
  const std::array tickets = {Must(MakeTicket(kLongWait)), Must(MakeTicket(kLongWait))};
  for (const std::string& ticket : tickets) GiveTicket(session(), ticket);
  peer.Await();
  std::ranges::copy(Pattern(kSize, 2), cache.begin());
  for (const std::string& ticket : tickets) {
    const BlockLease lease = Must(pool.Lease({0}, {.ticket = ticket}));
    EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
  }
  EXPECT_TRUE(cache == Pattern(kSize, 3));
  peer.Signal();
  peer.Await();
}

TEST_P(Conformance, LeaseReturnsWhenItsEarlyReaderWasKilledOrIsFrozen) {
  ShortenHeartbeats();
  PeerProcess& reader = AddPeer(kB, [&] {
    const RemotePool remote = Must(session().Open("kv", kA));
    Data out(kRow);
    const Future<void> read =
        remote.Read({.ticket = TakeTicket(session())}, RowsOf(out), {.release = false});
    AwaitEarlierCalls(session(), kA);
    SignalTest();
    AwaitTest();
  });
  Start();
  Data cache(kRow);
  Pool pool = Must(session().Expose("kv", RowsOf(cache)));
  for (const bool killed : {true, false}) {
    // A join waits only briefly for the other members to hear of it.
    ASSERT_TRUE(Eventually([&] { return session().Members().size() == 2; }));
    const std::string ticket = Must(MakeTicket(kLongWait));
    GiveTicket(session(), ticket);
    reader.Await();
    killed ? reader.Kill() : reader.Freeze();
    if (killed) reader.Launch(master().address());
    const BlockLease lease =
        Must(pool.Lease({0}, {.ttl = absl::InfiniteDuration(), .ticket = ticket}));
    EXPECT_EQ(Must(lease.Returned().Wait(kLongWait)), LeaseEnd::kReaderDied);
  }
  reader.Kill();
}

TEST_P(Conformance, FuturesOfAPoolDoNotWaitForAFrozenOwnerAndFailOnceItIsKilled) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& owner = AddPeer(kB, [&] {
    Data cache(kRow);
    const Pool pool = Must(session().Expose("kv", RowsOf(cache)));
    AwaitTest();
  });
  Start();
  const RemotePool remote = Must(session().Open("kv", kB));
  const std::string ticket = Must(MakeTicket(kLongWait));
  Data out(kRow);
  const Future<void> read = remote.Read({.ticket = ticket}, RowsOf(out));
  AwaitEarlierCalls(session(), kB);
  owner.Freeze();
  const Future<RemotePool> open = session().OpenAsync("kv", kB);
  const Future<RemotePool> cancelled = session().OpenAsync("kv", kB);
  const Future<void> claim = remote.ClaimAsync(ticket);
  const Future<void> release = remote.ReleaseAsync(ticket);
  cancelled.Cancel();
  EXPECT_THAT(cancelled.Wait(), Fails(kCancelled));
  EXPECT_THAT(remote.ClaimAsync(ticket, absl::Milliseconds(20)).Wait(), Fails(kDeadlineExceeded));
  EXPECT_FALSE(open.done() || claim.done() || release.done() || read.done());
  owner.Kill();
  EXPECT_THAT(open.Wait(), Fails(kUnavailable, kB));
  for (const Future<void>* call : {&read, &claim, &release})
    EXPECT_THAT(call->Wait(), Fails(kUnavailable, kB));
}

TEST_P(Conformance, PoolClosesInTheBackgroundDespiteAFrozenReader) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& reader = AddPeer(kB, [&] {
    const RemotePool remote = Must(session().Open("kv", kA));
    Data out(kRow);
    const Future<void> early = remote.Read({.ticket = Must(MakeTicket(kLongWait))}, RowsOf(out));
    EXPECT_OK(remote.Claim(TakeTicket(session())));
    AwaitEarlierCalls(session(), kA);
    SignalTest();
    EXPECT_THAT(early.Wait(), Fails(kAborted, "closed the pool"));
    SignalTest();
  });
  Start();
  Data cache(kRow);
  Pool pool = Must(session().Expose("kv", RowsOf(cache)));
  const BlockLease lease = Must(pool.Lease({0}, {.ttl = kLongWait}));
  GiveTicket(session(), lease.ticket());
  reader.Await();
  reader.Freeze();
  const Future<void> closed = pool.CloseAsync();
  EXPECT_THAT(pool.Lease({0}), Fails(kFailedPrecondition, "closed"));
  closed.Cancel();
  EXPECT_OK(closed.Wait());
  EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kRevoked);
  reader.Resume();
  reader.Await();
}

}  // namespace
}  // namespace tensorferry
