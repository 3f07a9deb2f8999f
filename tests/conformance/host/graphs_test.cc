// Steps between processes, some of which freeze or die.

#include "tests/conformance/harness.h"
#include "tests/support/ops.h"

namespace tensorferry {
namespace {

// From the caller through B's gate and then C, and back.
Callable MakeRing(Session& session) {
  Graph graph;
  const std::string x = graph.Placeholder(DType::kUInt8);
  const std::string y = graph.Identity(graph.Node("gate", {x}, {}, {.device = kB}), {.device = kC});
  EXPECT_OK(session.Extend(graph));
  return Must(session.MakeCallable({{x}, {y}}));
}

TEST_P(Conformance, StepsInFlightCarryTheRightBytesAndOutliveAWorker) {
  static Gate gate;
  gate.open = true;
  worker_options_.ops = {gate.op()};
  PeerProcess& b = AddPeer(kB, [] {
    AwaitTest();
    gate.open = false;
    gate.entered = 0;
    SignalTest();
    gate.AwaitEntries(1);
    SignalTest();
    ASSERT_TRUE(Eventually([] { return gate.cancelled == 1; }));
    gate.open = true;
    SignalTest();
  });
  PeerProcess& c = AddPeer(kC, [] {});
  Start();
  const Callable ring = MakeRing(session());
  std::list<Data> feeds;
  std::list<Future<Fetches>> steps;
  for (size_t size : {size_t{0}, kLarge, size_t{1}, size_t{40'000}}) {
    steps.push_back(ring.Run({View(feeds.emplace_back(Pattern(size, size)))}));
  }
  for (const Data& fed : feeds) {
    EXPECT_TRUE(BytesOf(Must(steps.front().Wait())[0]) == fed);
    steps.pop_front();
  }

  b.Signal();
  b.Await();
  const Future<Fetches> doomed = ring.Run({View(feeds.back())});
  b.Await();
  c.Kill();
  EXPECT_THAT(doomed.Wait(), Fails(kUnavailable, kC));
  b.Await();
  c.Launch(master().address());
  EXPECT_TRUE(BytesOf(Must(MakeRing(session()).Run({View(feeds.back())}).Wait())[0]) ==
              feeds.back());
}

TEST_P(Conformance, StepThatTimesOutAtAFrozenWorkerNeverWritesItsDestination) {
  static Gate gate;
  gate.open = true;
  worker_options_.ops = {gate.op()};
  AddPeer(kB, [] {});
  PeerProcess& c = AddPeer(kC, [] {});
  Start();
  const Callable ring = MakeRing(session());
  const Data fed = Pattern(100'000, 1);
  Data late(fed.size());
  ASSERT_OK(ring.Run({View(fed)}).Wait());
  c.Freeze();
  EXPECT_THAT(
      ring.Run({View(fed)}, {.out = {View(late)}, .timeout = absl::Milliseconds(200)}).Wait(),
      Fails(kDeadlineExceeded, kC));
  c.Resume();
  EXPECT_TRUE(BytesOf(Must(ring.Run({View(fed)}).Wait())[0]) == fed);
  EXPECT_TRUE(late == Data(fed.size()));
}

TEST_P(Conformance, FetchIntoAFeedWaitsUntilEveryWorkerHasTheFeed) {
  PeerProcess& b = AddPeer(kB, [] {});
  Start();
  Graph graph;
  const Data zeros(100'000);
  const std::string x = graph.Placeholder(DType::kUInt8);
  const std::vector<std::string> fetches = {graph.Constant(View(zeros), {.device = kA}),
                                            graph.Identity(x, {.device = kB})};
  ASSERT_OK(session().Extend(graph));
  const Callable swap = Must(session().MakeCallable({{x}, fetches}));
  Data both = Pattern(zeros.size(), 1);
  Data copy(zeros.size());
  b.Freeze();
  const Future<Fetches> step = swap.Run({View(both)}, {.out = {View(both), View(copy)}});
  ASSERT_OK(session().Run({}, {fetches[0]}));  // By now this worker's part has run.
  b.Resume();
  ASSERT_OK(step.Wait());
  EXPECT_TRUE(both == zeros);
  EXPECT_TRUE(copy == Pattern(zeros.size(), 1));
}

TEST_P(Conformance, StepOfACallerThatDiesIsAborted) {
  static Gate gate;
  worker_options_.ops = {gate.op()};
  PeerProcess& caller = AddPeer(kB, [&] {
    Graph graph;
    const Ints value = {1};
    const std::string held = graph.Node("gate", {graph.Constant(View(value))}, {}, {.device = kA});
    ASSERT_OK(session().Extend(graph));
    session().Run({}, {held}).IgnoreError();
  });
  Start();
  gate.AwaitEntries(1);
  const int cancelled = gate.cancelled;
  caller.Kill();
  EXPECT_TRUE(Eventually([&] { return gate.cancelled == cancelled + 1; }));
  gate.entered = 0;
}

}  // namespace
}  // namespace tensorferry
