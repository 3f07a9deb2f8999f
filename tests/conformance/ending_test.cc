// Deadlines, cancelling, aborting, leaving and closing.

#include "tests/conformance/harness.h"

namespace tensorferry {
namespace {

constexpr absl::Duration kBrief = absl::Milliseconds(30);

TEST_P(Conformance, CancellingOneOfFourWaitersServesTheOthersInOrder) {
  AddPeer(kB, [&] {
    Sync(kA);
    for (int i = 0; i < 3; ++i) ASSERT_OK(SendPattern("x", 9, i, {.to = kA}));
  });
  Start();
  std::vector<Future<Message>> waiters(4);
  for (Future<Message>& waiter : waiters) waiter = session().Recv("x", {.source = kB});
  waiters[1].Cancel();
  EXPECT_THAT(waiters[1].Wait(), Fails(kCancelled, "\"x\"", kB));
  waiters.erase(waiters.begin() + 1);
  Sync(kB);
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK(waiters[i].Wait());
    waiters[i].Cancel();  // Too late: the value is kept.
    EXPECT_EQ(BytesOf(Must(waiters[i].Wait()).tensor), Pattern(9, i));
  }
}

TEST_P(Conformance, DeadlineEndsAReceiveButAWaitsTimeoutDoesNot) {
  AddPeer(kB, [&] {
    Sync(kA);
    ASSERT_OK(SendPattern("x", 9, 1, {.to = kA, .step = 3}));
  });
  Start();
  EXPECT_THAT(session().Recv("x", {.source = kB, .step = 3, .timeout = kBrief}).Wait(),
              Fails(kDeadlineExceeded, "\"x\" (step 3)", kB, "30ms"));
  { const Future<Message> dropped = session().Recv("x", {.source = kB, .step = 3}); }
  const Future<Message> received =
      session().Recv("x", {.source = kB, .step = 3, .timeout = absl::InfiniteDuration()});
  EXPECT_THAT(received.Wait(kBrief), Fails(kDeadlineExceeded, "goes on"));
  EXPECT_FALSE(received.done());
  Sync(kB);
  EXPECT_EQ(BytesOf(Must(received.Wait()).tensor), Pattern(9, 1));
}

TEST_P(Conformance, SendThatEndsBeforeItsReceiveIsSurelyUndelivered) {
  AddPeer(kB, [&] {
    Sync(kA);
    ExpectPattern("x", kLarge, 3, {.source = kA});
  });
  Start();
  ASSERT_OK(session().PathTo(kB));
  const absl::Status late = SendPattern("x", kLarge, 1, {.to = kB, .timeout = kBrief});
  EXPECT_THAT(late, Fails(kDeadlineExceeded, "its receive has not been posted", "not delivered"));
  EXPECT_FALSE(MayHaveArrived(late));
  const Data data = Pattern(kLarge, 2);
  const Future<void> cancelled = session().Send("x", View(data), {.to = kB});
  cancelled.Cancel();
  EXPECT_THAT(cancelled.Wait(), Fails(kCancelled, "not delivered"));
  Sync(kB);
  EXPECT_OK(SendPattern("x", kLarge, 3, {.to = kB}));
}

TEST_P(Conformance, ReceiveThatFailsBeforeItsFirstByteConsumesNothing) {
  PeerProcess& sender = AddPeer(kB, [&] {
    const std::vector<Data> data = {Pattern(kLarge, 1), Pattern(kLarge, 2)};
    const Future<void> first = session().Send("x", View(data[0]), {.to = kA});
    const Future<void> second = session().Send("x", View(data[1]), {.to = kA});
    Sync(kA);
    SignalTest();
    EXPECT_OK(first.Wait());
    EXPECT_OK(second.Wait());
  });
  Start();
  Sync(kB);
  sender.Await();
  sender.Freeze();
  Data untouched(kLarge, 7);
  const Future<Message> failing =
      session().Recv("x", View(untouched), {.source = kB, .timeout = kBrief});
  const Future<Message> next = session().Recv("x", {.source = kB});
  EXPECT_THAT(failing.Wait(), Fails(kDeadlineExceeded, "announced"));
  sender.Resume();
  EXPECT_TRUE(BytesOf(Must(next.Wait()).tensor) == Pattern(kLarge, 1));
  ExpectPattern("x", kLarge, 2, {.source = kB});
  EXPECT_TRUE(untouched == Data(kLarge, 7));
}

TEST_P(Conformance, AbortGivesWaitingAndLaterCallsTheFirstStatus) {
  PeerProcess& peer = AddPeer(kB, [&] {
    const Future<Message> waiting = session().Recv("y", {.source = kA});
    Sync(kA);
    SignalTest();
    EXPECT_THAT(waiting.Wait(), Fails(kUnavailable, kA, "loss is NaN"));
  });
  Start();
  const Data data = Pattern(kLarge, 1);
  const Future<void> sending = session().Send("x", View(data), {.to = kB});
  const Future<Message> receiving = session().Recv("x", {.source = kB});
  Sync(kB);
  peer.Await();
  session().Abort(absl::DataLossError("loss is NaN"));
  session().Abort(absl::InternalError("second"));
  EXPECT_THAT(sending.Wait(), Fails(kDataLoss, "loss is NaN"));
  EXPECT_THAT(receiving.Wait(), Fails(kDataLoss, "loss is NaN"));
  EXPECT_THAT(session().Recv("z", {.source = kAny}).Wait(), Fails(kDataLoss, "loss is NaN"));
}

TEST_P(Conformance, StepCleanUpAbortsItsTransfersAndRefusesLateOnes) {
  AddPeer(kB, [&] {
    const Data data = Pattern(kLarge, 1);
    const Future<void> announced = session().Send("x", View(data), {.to = kA, .step = 7});
    Sync(kA);
    EXPECT_THAT(announced.Wait(), Fails(kAborted, kA, "cleaned up", "not delivered"));
    EXPECT_THAT(SendPattern("x", 9, 1, {.to = kA, .step = 7}), Fails(kAborted, "not delivered"));
    ASSERT_OK(SendPattern("x", 9, 2, {.to = kA, .step = 8}));
  });
  Start();
  const Future<Message> waiting = session().Recv("y", {.source = kAny, .step = 7});
  Sync(kB);
  session().AbortStep(7);
  session().AbortStep(7, absl::InternalError("second"));
  EXPECT_THAT(waiting.Wait(), Fails(kAborted, "cleaned up"));
  EXPECT_THAT(session().Recv("x", {.source = kB, .step = 7}).Wait(), Fails(kAborted, "cleaned up"));
  EXPECT_THAT(SendPattern("x", 9, 1, {.to = kB, .step = 7}), Fails(kAborted, "cleaned up"));
  ExpectPattern("x", 9, 2, {.source = kB, .step = 8});
}

TEST_P(Conformance, CloseEndsTheSessionForEveryone) {
  PeerProcess& peer = AddPeer(kB, [&] {
    const Future<Message> waiting = session().Recv("x", {.source = kAny});
    SignalTest();
    EXPECT_THAT(waiting.Wait(), Fails(kAborted, "closed"));
    EXPECT_THAT(SendPattern("x", 9, 1, {.to = kA}), Fails(kAborted, "closed"));
  });
  Start();
  peer.Await();
  const Future<Message> waiting = session().Recv("x", {.source = kB});
  ASSERT_OK(session().Close());
  EXPECT_THAT(waiting.Wait(), Fails(kAborted, "closed"));
  EXPECT_OK(session().Close());
}

TEST_P(Conformance, SendIsOkEvenIfTheReceiverLeavesAtOnce) {
  constexpr int kRounds = 20;
  AddPeer(kB, [&] {
    for (int i = 0; i < kRounds; ++i) {
      Session brief = Must(worker().Join(absl::StrCat("brief ", i)));
      ASSERT_OK(brief.Recv("x", {.source = kA}).Wait());
    }
    ExpectPattern("last", 9, 1, {.source = kA});
    worker().Stop();
  });
  Start();
  for (int i = 0; i < kRounds; ++i) {
    Session brief = Must(worker().Join(absl::StrCat("brief ", i)));
    ASSERT_OK(brief.Send("x", TensorGroup(), {.to = kB}).Wait());
  }
  EXPECT_OK(SendPattern("last", 9, 1, {.to = kB}));
}

TEST_P(Conformance, WhatWasSentOkOutlivesItsSender) {
  if (!GetParam().eager) GTEST_SKIP() << "without eager messages, no send is OK before its receive";
  PeerProcess& sender = AddPeer(kB, [&] {
    for (int i = 0; i < 3; ++i) ASSERT_OK(SendPattern("x", 9, i, {.to = kA}));
    ASSERT_OK(session().End("x", {.to = kA}).Wait());
  });
  Start();
  sender.Finish();
  ASSERT_TRUE(Eventually([&] { return session().Members("b").empty(); }));
  for (int i = 0; i < 3; ++i) ExpectPattern("x", 9, i, {.source = kB});
  EXPECT_TRUE(IsEndOfStream(session().Recv("x", {.source = kB}).Wait().status()));
  EXPECT_THAT(session().Recv("y", {.source = kB}).Wait(), Fails(kUnavailable, kB, "stopped"));
  EXPECT_THAT(SendPattern("y", 9, 1, {.to = kB}), Fails(kUnavailable, kB, "not delivered"));
}

}  // namespace
}  // namespace tensorferry
