// Who holds what, and waits for readers, with processes that freeze or die.

#include <future>

#include "absl/time/clock.h"

#include "tests/conformance/trapped.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

ClusterInfo DescribeOnce(Client& client, const std::function<bool(const ClusterInfo&)>& holds) {
  const absl::Time deadline = absl::Now() + kLongWait;
  while (true) {
    ClusterInfo cluster = Must(client.Describe());
    if (holds(cluster) || absl::Now() > deadline) return cluster;
    absl::SleepFor(absl::Milliseconds(5));
  }
}

TEST_P(Conformance, StatusShowsWhatAPeerHoldsThenOnlyItsVersionWhileFrozenAndNothingOnceDead) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  Data data(4 * kRow);
  PeerProcess& owner = AddPeer(kB, [&] {
    const Publication published = Must(session().Publish("w", {{"w", Rows(data)}}, {.version = 3}));
    Pool pool = Must(session().Expose("kv", {{"", Rows(data)}}));
    const BlockLease lease = Must(pool.Lease({1, 2}));
    EXPECT_OK(session().Send("ticket", TensorGroup(), {.to = kA, .meta = lease.ticket()}).Wait());
    AwaitTest();
  });
  Start();
  const std::string ticket = Must(session().Recv("ticket", {.source = kB}).Wait()).meta;
  const RemotePool pool = Must(session().Open("kv", kB));
  EXPECT_OK(pool.Claim(ticket));
  EXPECT_OK(session().Fetch("w", {.version = 3}).Wait());
  const Future<void> sent = session().Send("x\x1b\xff", Rows(data), {.to = kB, .step = 5});

  Client client = Must(Client::Connect({master().address()}));
  ClusterInfo cluster = DescribeOnce(client, [](const ClusterInfo& now) {
    return now.unreceived_count > 0 && now.versions.at(0).reader_count > 0;
  });
  EXPECT_THAT(cluster.versions,
              ElementsAre(testing::FieldsAre(testing::_, "w", 3, data.size(), ElementsAre(kB), 0,
                                             IsEmpty(), ElementsAre(kA), 1, testing::_, data.size(),
                                             testing::Gt(absl::ZeroDuration()))));
  EXPECT_THAT(cluster.pools,
              ElementsAre(testing::FieldsAre(kB, testing::_, "kv", 4, data.size(), 1)));
  EXPECT_THAT(cluster.leases,
              ElementsAre(testing::FieldsAre(kB, testing::_, "kv", ticket.substr(ticket.size() - 6),
                                             2, ElementsAre(kA), true, testing::_)));
  EXPECT_THAT(cluster.unreceived, ElementsAre(testing::FieldsAre(kB, testing::_, kA, "x\\x1b\\xff",
                                                                 5, data.size(), testing::_)));

  owner.Freeze();
  cluster = Must(client.Describe());
  EXPECT_THAT(cluster.versions.at(0).publishers, ElementsAre(kB));
  EXPECT_FALSE(cluster.workers.at(1).reachable.ok());

  owner.Kill();
  cluster = DescribeOnce(client, [](const ClusterInfo& now) { return now.versions.empty(); });
  EXPECT_EQ(cluster.version_count + cluster.pool_count + cluster.lease_count, 0);
  std::ignore = sent.Wait();
}

TEST_P(Conformance, WaitForReadersNamesOneThatIsKilledMidFetchAndOneThatFreezes) {
  ShortenHeartbeats();
  Data data(kRow);
  PeerProcess& killed = AddPeer(kB, [&] {
    const TensorStream stream = Must(session().Stream("w"));
    SignalTest();
    AwaitTest();
  });
  PeerProcess& frozen = AddPeer(kC, [&] {
    EXPECT_OK(session().WaitVersion("w"));
    SignalTest();
  });
  Start();
  const Publication published = Must(session().Publish("w", {{"w", Rows(data)}}));
  killed.Await();
  frozen.Await();
  Client client = Must(Client::Connect({master().address()}));
  auto both = std::async(std::launch::async, [&] { return published.WaitFetched(2); });
  const ClusterInfo cluster = DescribeOnce(client, [](const ClusterInfo& now) {
    return now.waiting > 0 && !now.versions.at(0).reading.empty();
  });
  EXPECT_THAT(cluster.versions.at(0).reading, ElementsAre(kB));

  killed.Kill();
  EXPECT_THAT(both.get(), Fails(kUnavailable, "0 of 2 readers", kB, "died"));
  frozen.Freeze();
  EXPECT_THAT(published.WaitFetched(1), Fails(kUnavailable, "0 of 1 readers", kC, "died"));
  frozen.Kill();
}

}  // namespace
}  // namespace tensorferry
