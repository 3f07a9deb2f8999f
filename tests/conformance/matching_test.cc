// Which receive gets which message.

#include <thread>

#include "tests/conformance/harness.h"

namespace tensorferry {
namespace {

size_t MixedSize(int i) { return i % 3 == 0 ? 100'000 + i : i; }

TEST_P(Conformance, SendThenReceiveAndReceiveThenSend) {
  AddPeer(kB, [&] {
    const Data data = Pattern(100, 1);
    const Future<void> first = session().Send("first", View(data), {.to = kA});
    Sync(kA);
    ASSERT_OK(SendPattern("second", 100, 2, {.to = kA}));
    ASSERT_OK(first.Wait());
  });
  Start();
  const Future<Message> second = session().Recv("second", {.source = kB});
  Sync(kB);
  ExpectPattern("first", 100, 1, {.source = kB});
  EXPECT_EQ(BytesOf(Must(second.Wait()).tensor), Pattern(100, 2));
}

TEST_P(Conformance, SmallAndLargeOnOneKeyKeepTheirOrder) {
  constexpr int kCount = 300;
  AddPeer(kB, [&] {
    std::list<Data> data;
    std::list<Future<void>> sends;
    for (int i = 0; i < kCount; ++i) {
      sends.push_back(
          session().Send("x", View(data.emplace_back(Pattern(MixedSize(i), i))), {.to = kA}));
    }
    for (const Future<void>& send : sends) ASSERT_OK(send.Wait());
  });
  Start();
  std::vector<Future<Message>> posted(kCount / 2);
  for (Future<Message>& receive : posted) receive = session().Recv("x", {.source = kB});
  for (int i = kCount / 2; i < kCount; ++i) ExpectPattern("x", MixedSize(i), i, {.source = kB});
  for (int i = 0; i < kCount / 2; ++i) {
    EXPECT_TRUE(BytesOf(Must(posted[i].Wait()).tensor) == Pattern(MixedSize(i), i)) << i;
  }
}

TEST_P(Conformance, NamesStepsAndSessionsAreApart) {
  AddPeer(kB, [&] {
    Session other = Must(worker().Join("other"));
    const std::vector<Data> data = {Pattern(9, 0), Pattern(9, 1), Pattern(9, 2), Pattern(9, 3)};
    for (const Future<void>& send : {other.Send("x", View(data[0]), {.to = kA}),
                                     session().Send("x", View(data[1]), {.to = kA, .step = -1}),
                                     session().Send("y", View(data[2]), {.to = kA}),
                                     session().Send("x", View(data[3]), {.to = kA})}) {
      ASSERT_OK(send.Wait());
    }
  });
  Start();
  ExpectPattern("x", 9, 3, {.source = kB});
  ExpectPattern("y", 9, 2, {.source = kB});
  ExpectPattern("x", 9, 1, {.source = kB, .step = -1});
  Session other = Must(worker().Join("other"));
  EXPECT_EQ(BytesOf(Must(other.Recv("x", {.source = kB}).Wait()).tensor), Pattern(9, 0));
}

TEST_P(Conformance, SpellingsOfOneDeviceAreOneKey) {
  if (TensorsAreOnGpu()) GTEST_SKIP() << "it spells the host's device";
  AddPeer(kB, [&] {
    int seed = 0;
    for (const char* to : {"a/0", "/task:0/job:a/cpu:0", "a/0/0/device:CPU:0", "a/0/cpu"}) {
      ASSERT_OK(SendPattern("x", 9, seed++, {.to = to}));
    }
  });
  Start();
  ExpectPattern("x", 9, 0, {.source = "/job:b/replica:0/task:0/device:CPU:0", .device = "cpu"});
  ExpectPattern("x", 9, 1, {.source = "b/0"});
  ExpectPattern("x", 9, 2, {.source = "b/0/CPU:0", .device = "/job:a/task:0/device:cpu:0"});
  ExpectPattern("x", 9, 3, {.source = " /job:b/task:0 "});
}

TEST_P(Conformance, AnySourceKeepsEachSendersOrderAndTellsEachEndOnce) {
  constexpr int kCount = 30;
  const auto produce = [&] {
    for (int i = 0; i < kCount; ++i) ASSERT_OK(SendPattern("x", MixedSize(i), i, {.to = kA}));
    ASSERT_OK(session().End("x", {.to = kA}).Wait());
  };
  AddPeer(kB, produce);
  AddPeer(kC, produce);
  Start();
  std::map<std::string, int> received;
  std::vector<std::string> ended;
  while (ended.size() < 2) {
    const absl::StatusOr<Message> message = session().Recv("x", {.source = kAny}).Wait();
    if (IsEndOfStream(message.status())) {
      EXPECT_EQ(received[ended.emplace_back(EndOfStreamSource(message.status()))], kCount);
      continue;
    }
    ASSERT_OK(message);
    const int i = received[message->source]++;
    EXPECT_TRUE(BytesOf(message->tensor) == Pattern(MixedSize(i), i));
  }
  EXPECT_THAT(ended, testing::UnorderedElementsAre(kB, kC));
}

TEST_P(Conformance, EndOfStreamFollowsTheMessagesAndStays) {
  AddPeer(kB, [&] {
    const Data data = Pattern(kLarge, 1);
    const Future<void> last = session().Send("x", View(data), {.to = kA, .step = 4});
    ASSERT_OK(session().End("x", {.to = kA}).Wait());
    EXPECT_THAT(SendPattern("x", 1, 1, {.to = kA}), Fails(kFailedPrecondition, "ended"));
    ASSERT_OK(last.Wait());
    ASSERT_OK(SendPattern("y", 9, 2, {.to = kA}));
  });
  Start();
  const absl::Status ended = session().Recv("x", {.source = kB, .step = 5}).Wait().status();
  EXPECT_TRUE(IsEndOfStream(ended)) << ended;
  EXPECT_EQ(EndOfStreamSource(ended), kB);
  // For any source the end waits until nothing of that source's is left, at any step.
  const Future<Message> from_any = session().Recv("x", {.source = kAny, .step = 5});
  EXPECT_FALSE(from_any.done());
  ExpectPattern("x", kLarge, 1, {.source = kB, .step = 4});
  EXPECT_TRUE(IsEndOfStream(from_any.Wait().status()));
  EXPECT_TRUE(IsEndOfStream(session().Recv("x", {.source = kB, .step = 4}).Wait().status()));
  ExpectPattern("y", 9, 2, {.source = kB});
}

TEST_P(Conformance, TransfersWaitForAPeerThatJoinsLate) {
  PeerProcess& late = AddPeer(kB, [&] {
    ExpectPattern("there", kLarge, 1, {.source = kA});
    ASSERT_OK(SendPattern("back", 9, 2, {.to = kA}));
  });
  Start(/*launch_peers=*/false);
  const Data data = Pattern(kLarge, 1);
  const Future<void> sent = session().Send("there", View(data), {.to = kB});
  const Future<Message> received = session().Recv("back", {.source = kB});
  late.Launch(master().address());
  EXPECT_OK(sent.Wait());
  EXPECT_EQ(BytesOf(Must(received.Wait()).tensor), Pattern(9, 2));
  EXPECT_THAT(SendPattern("x", 9, 1, {.to = kC, .timeout = absl::Milliseconds(20)}),
              Fails(kDeadlineExceeded, "/job:c/replica:0/task:0 has not joined", "not delivered"));
}

TEST_P(Conformance, ManyThreadsInBothDirections) {
  const auto exchange = [&](const char* peer) {
    std::list<std::jthread> threads;
    for (int step = 0; step < 4; ++step) {
      threads.emplace_back([&, step] {
        for (int i = 0; i < 60; ++i) {
          const Data data = Pattern(MixedSize(i), i + step);
          const Future<void> sent = session().Send("x", View(data), {.to = peer, .step = step});
          ExpectPattern("x", MixedSize(i), i + step, {.source = peer, .step = step});
          ASSERT_OK(sent.Wait());
        }
      });
    }
  };
  AddPeer(kB, [&] { exchange(kA); });
  Start();
  exchange(kB);
}

TEST_P(Conformance, TransfersFinishWhileNobodyWaits) {
  PeerProcess& peer = AddPeer(kB, [&] {
    for (int i = 0; i < 20; ++i) {  // Quick replies, after which acknowledgements wait for one.
      ASSERT_OK(session().Recv("ping", {.source = kA}).Wait());
      ASSERT_OK(session().Send("pong", TensorGroup(), {.to = kA}).Wait());
    }
    ASSERT_OK(session().Recv("ping", {.source = kA}).Wait());
    AwaitTest();
    const Future<Message> received = session().Recv("x", {.source = kA});
    ASSERT_TRUE(Eventually([&] { return received.done(); }));
    EXPECT_TRUE(BytesOf(Must(received.Wait()).tensor) == Pattern(kLarge, 1));
  });
  Start();
  for (int i = 0; i < 20; ++i) {
    ASSERT_OK(session().Send("ping", TensorGroup(), {.to = kB}).Wait());
    ASSERT_OK(session().Recv("pong", {.source = kB}).Wait());
  }
  ASSERT_OK(session().Send("ping", TensorGroup(), {.to = kB}).Wait());
  peer.Signal();

  const Data data = Pattern(kLarge, 1);
  std::atomic<bool> called = false;
  const Future<void> sent = session().Send("x", View(data), {.to = kB});
  sent.OnDone([&] { called = !session().Members().empty(); });  // Would deadlock under the lock.
  EXPECT_TRUE(Eventually([&] { return called.load(); }));
  EXPECT_OK(sent.Wait());
}

}  // namespace
}  // namespace tensorferry
