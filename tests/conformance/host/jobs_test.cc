// Jobs between processes, some of which die or freeze in the middle of a task.

#include "tests/support/jobs.h"

#include "tests/conformance/harness.h"

namespace tensorferry {
namespace {

TEST_P(Conformance, EachElementComesOnceThoughOneWorkerDiesAndOneFreezes) {
  worker_options_.ops = {Patterns()};
  ShortenHeartbeats();
  PeerProcess& b = AddPeer(kB, [] {});
  PeerProcess& c = AddPeer(kC, [] {});
  Start();
  Client client = Must(Client::Connect({master().address()}));
  ASSERT_OK(client.CreateDataset("d", PatternDataset(8, 100'000)));
  ASSERT_OK(client.SubmitJob("d", {.name = "j", .filters = {"/job:b", "/job:c"}}));
  Consumer consumer = Must(worker().Consume("j", {.prefetch = 2}));
  // Back-pressure keeps both in the middle of their first task.
  ASSERT_TRUE(Eventually([&] { return Must(client.DescribeJob("j")).running == 2; }));
  Ints taken = Take(consumer, 5);
  b.Kill();
  c.Freeze();
  b.Launch(master().address());
  taken = Sorted(taken, Take(consumer, 70));
  ASSERT_TRUE(Eventually([&] { return Must(client.DescribeJob("j")).workers.at(1).failed == 1; }));
  c.Resume();
  EXPECT_EQ(Sorted(taken, Take(consumer)), Below(8 * kInTask));
  EXPECT_EQ(Must(client.WaitJob("j")).workers.at(0).failed, 1);
}

}  // namespace
}  // namespace tensorferry
