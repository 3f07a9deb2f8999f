// Killed, frozen and restarted peers.

#include <malloc.h>

#include "tests/conformance/trapped.h"

namespace tensorferry {
namespace {

TEST_P(Conformance, KilledPeerFailsAThousandReceivesWithoutTheMaster) {
  master_options_.heartbeat_interval = absl::Minutes(10);  // No timeout can be what notices.
  PeerProcess& peer = AddPeer(kB, [] {});
  Start();
  ASSERT_OK(session().PathTo(kB));
  master().Stop();
  const size_t baseline = mallinfo2().uordblks;
  {
    std::vector<Future<Message>> receives(1000);
    int step = 0;
    for (Future<Message>& receive : receives)
      receive = session().Recv("x", {.source = kB, .step = step++});
    const Data data = Pattern(kLarge, 1);
    const Future<void> sent = session().Send("y", View(data), {.to = kB});
    peer.Kill();
    for (const Future<Message>& receive : receives)
      ASSERT_THAT(receive.Wait(), Fails(kUnavailable, "\"x\"", kB));
    EXPECT_THAT(sent.Wait(), Fails(kUnavailable, "\"y\"", kB, "not delivered"));
  }
  // A real driver takes megabytes of the heap for the context that the send has made.
  if (!TensorsAreOnGpu() || TrapsWork())
    EXPECT_TRUE(Eventually([&] { return mallinfo2().uordblks < baseline + (256 << 10); }));
  EXPECT_THAT(SendPattern("y", 9, 1, {.to = kB}), Fails(kUnavailable, "cannot reach", kB));
}

TEST_P(Conformance, SenderKilledPartWay) {
  SKIP_WITHOUT_TRAPS();
  PeerProcess& sender = AddPeer(kB, [&] {
    const TrappedSource source;
    session().Send("x", source.view(), {.to = kA}).Wait().IgnoreError();
  });
  Start();
  const Future<Message> received = session().Recv("x", {.source = kAny});
  sender.AwaitFrozen();
  sender.Kill();
  EXPECT_THAT(received.Wait(), Fails(kUnavailable, kB));
}

TEST_P(Conformance, ReceiverKilledPartWay) {
  SKIP_WITHOUT_TRAPS();
  PeerProcess& receiver = AddPeer(kB, [&] {
    const TrappedDestination destination;
    session().Recv("x", destination.view(), {.source = kA}).Wait().IgnoreError();
  });
  Start();
  Data data(kHuge, 1);
  const Future<void> sent = session().Send("x", Rows(data), {.to = kB});
  receiver.AwaitFrozen();
  receiver.Kill();
  EXPECT_THAT(sent.Wait(), Fails(kUnavailable, kB, "not delivered"));
}

TEST_P(Conformance, ReceiveCancelledWhileTheSenderIsFrozenIsNeverWrittenAgain) {
  SKIP_WITHOUT_TRAPS();
  PeerProcess& sender = AddPeer(kB, [&] {
    const TrappedSource source;
    EXPECT_THAT(session().Send("x", source.view(), {.to = kA}).Wait(),
                Fails(kAborted, "cancelled"));
    ASSERT_OK(SendPattern("x", kLarge, 1, {.to = kA}));
  });
  Start();
  Data out(kHuge);
  const Future<Message> received = session().Recv("x", Rows(out), {.source = kB});
  sender.AwaitFrozen();
  received.Cancel();
  EXPECT_THAT(received.Wait(), Fails(kCancelled));
  std::fill(out.begin(), out.end(), 0xab);
  sender.Resume();
  ExpectPattern("x", kLarge, 1, {.source = kB});
  EXPECT_EQ(CountBytes(out.data(), out.size(), 0xab), kHuge);
}

TEST_P(Conformance, SendCancelledWhileTheReceiverIsFrozenIsNeverReadAgain) {
  SKIP_WITHOUT_TRAPS();
  master_options_.heartbeat_interval = absl::Minutes(10);
  // Pieces this small are sent from where they lie, so the transport holds the caller's memory.
  constexpr int64_t kPiece = 8 << 20;
  const auto piece = [](void* data, int64_t offset) {
    return TensorView(static_cast<uint8_t*>(data) + offset, {kPiece});
  };
  PeerProcess& receiver = AddPeer(kB, [&] {
    const TrappedDestination destination;
    auto* bytes = static_cast<uint8_t*>(destination.view().data);
    std::list<Future<Message>> receives;
    for (int64_t at = 0; at < kHuge; at += kPiece) {
      receives.push_back(session().Recv("x", piece(bytes, at), {.source = kA}));
    }
    Sync(kA);
    // A piece that had left the sender in full may still arrive, but only as it was.
    const uint8_t* next = bytes;
    for (const Future<Message>& receive : receives) {
      if (receive.Wait().ok()) EXPECT_EQ(CountBytes(next, kPiece, 1), kPiece);
      next += kPiece;
    }
    EXPECT_EQ(CountBytes(bytes, kHuge, 2), 0);
    SignalTest();
    ExpectPattern("y", kLarge, 1, {.source = kA});
  });
  Start();
  Data data(kHuge, 1);
  Sync(kB);
  std::list<Future<void>> sends;
  for (int64_t at = 0; at < kHuge; at += kPiece) {
    sends.push_back(session().Send("x", piece(data.data(), at), {.to = kB}));
  }
  receiver.AwaitFrozen();
  // The connection fills. Pieces end in any order, so which of them are left is not known.
  const auto stuck = std::ranges::find_if(sends, [](const Future<void>& send) {
    return absl::IsDeadlineExceeded(send.Wait(absl::Milliseconds(300)));
  });
  ASSERT_NE(stuck, sends.end());
  for (const Future<void>& send : sends) send.Cancel();
  EXPECT_THAT(stuck->Wait(), Fails(kCancelled));
  for (const Future<void>& send : sends) send.Wait().IgnoreError();
  sends.clear();
  std::fill(data.begin(), data.end(), 2);
  const Future<void> end = session().End("x", {.to = kB});  // For receives that lost their message.
  receiver.Resume();
  receiver.Await();
  EXPECT_OK(SendPattern("y", kLarge, 1, {.to = kB}));
}

// On RDMA the receiver reads by itself, so here it may find the buffer already reused.
TEST_P(Conformance, ReceiverThatWakesAfterItsSendWasCancelledGetsNoWrongByte) {
  constexpr size_t kSize = 64 << 10;
  PeerProcess& sender = AddPeer(kB, [&] {
    Data data(kSize, 1);
    const Future<void> sent = session().Send("x", View(data), {.to = kC});
    Sync(kC);
    SignalTest();
    AwaitTest();
    EXPECT_THAT(sent.Wait(absl::Milliseconds(300)), Fails(kDeadlineExceeded));  // It sees the pull.
    sent.Cancel();
    EXPECT_THAT(sent.Wait(), Fails(kCancelled));
    std::fill(data.begin(), data.end(), 2);
    const Future<void> end = session().End("x", {.to = kC});
    SignalTest();
    AwaitTest();
  });
  PeerProcess& receiver = AddPeer(kC, [&] {
    Sync(kB);
    SignalTest();
    AwaitTest();
    Data out(kSize);
    const Future<Message> received = session().Recv("x", View(out), {.source = kB});
    SignalTest();
    EXPECT_TRUE(!received.Wait().ok() || out == Data(kSize, 1));
    SignalTest();
  });
  Start();
  sender.Await();
  receiver.Await();
  sender.Freeze();
  receiver.Signal();
  receiver.Await();
  receiver.Freeze();
  sender.Resume();
  sender.Signal();
  sender.Await();
  receiver.Resume();
  receiver.Await();
  sender.Signal();
}

TEST_P(Conformance, ReceiveCancelledAtFullSpeedIsNeverWrittenAgain) {
  constexpr size_t kSize = 24 << 20;
  PeerProcess& sender = AddPeer(kB, [&] {
    const Data data(kSize, 1);
    session().Send("x", View(data), {.to = kA}).Wait().IgnoreError();
    SignalTest();
  });
  Start();
  Data out(kSize);
  const Future<Message> received = session().Recv("x", View(out), {.source = kB});
  const volatile uint8_t& first = out[0];
  while (Unwatched([&] { return first == 0; }) && !received.done()) std::this_thread::yield();
  received.Cancel();
  if (received.Wait().ok()) EXPECT_EQ(CountBytes(out.data(), out.size(), 1), kSize);
  std::fill(out.rbegin(), out.rend(), 0xab);
  sender.Await();
  EXPECT_EQ(CountBytes(out.data(), out.size(), 0xab), kSize);
}

TEST_P(Conformance, FrozenPeerIsNoticedWithoutTheMasterAndHoldsUpNobodyElse) {
  SKIP_WITHOUT_TRAPS();
  ShortenHeartbeats();
  PeerProcess& frozen = AddPeer(kB, [&] {
    const TrappedDestination destination;
    session().Recv("x", destination.view(), {.source = kA}).Wait().IgnoreError();
  });
  AddPeer(kC, [&] {
    for (int i = 0; i < 2; ++i) ExpectPattern("x", kLarge, i, {.source = kA});
  });
  Start();
  master().Stop();
  Data data(kHuge, 1);
  const Future<void> stuck = session().Send("x", Rows(data), {.to = kB});
  frozen.AwaitFrozen();
  const Future<Message> waiting = session().Recv("y", {.source = kB});
  EXPECT_OK(SendPattern("x", kLarge, 0, {.to = kC}));
  EXPECT_THAT(stuck.Wait(), Fails(kUnavailable, kB, "frozen or cut off"));
  EXPECT_THAT(waiting.Wait(), Fails(kUnavailable, kB, "frozen or cut off"));
  EXPECT_OK(SendPattern("x", kLarge, 1, {.to = kC}));
}

TEST_P(Conformance, ReceiverThatMissedAJoinHearsAKnownMemberWithoutTheMaster) {
  PeerProcess& behind = AddPeer(kB, [&] {
    AwaitTest();
    ExpectPattern("x", kLarge, 1, {.source = kA});
  });
  PeerProcess& late = AddPeer(kC, [&] {
    AwaitTest();
    session().Leave();
    SignalTest();
  });
  Start(/*launch_peers=*/false);
  behind.Launch(master().address());
  ASSERT_TRUE(Eventually([&] { return session().Members().size() == 2; }));
  behind.Freeze();
  // The first change may answer the frozen worker's heartbeat. The second cannot.
  late.Launch(master().address());
  ASSERT_TRUE(Eventually([&] { return session().Members().size() == 3; }));
  late.Signal();
  late.Await();
  ASSERT_TRUE(Eventually([&] { return session().Members().size() == 2; }));
  master().Stop();
  behind.Resume();
  behind.Signal();
  EXPECT_OK(SendPattern("x", kLarge, 1, {.to = kB}));
}

// Both ends close the link while one's send is stuck, and that one hears of it all at once.
TEST_P(Conformance, EndsThatFreezeInTurnCloseAStuckLinkAndMakeANewOne) {
  SKIP_WITHOUT_TRAPS();
  ShortenHeartbeats();
  PeerProcess& sender = AddPeer(kB, [&] {
    Data data(kHuge, 1);
    AwaitTest();
    EXPECT_THAT(session().Send("x", Rows(data), {.to = kC}).Wait(), Fails(kUnavailable, kC));
    SignalTest();
    AwaitTest();
    EXPECT_OK(SendPattern("y", kLarge, 1, {.to = kC}));
  });
  PeerProcess& receiver = AddPeer(kC, [&] {
    const TrappedDestination destination;
    AwaitTest();
    EXPECT_THAT(session().Recv("x", destination.view(), {.source = kB}).Wait(),
                Fails(kUnavailable, kB));
    SignalTest();
    AwaitTest();
    ExpectPattern("y", kLarge, 1, {.source = kB});
    SignalTest();
  });
  Start();
  sender.Signal();
  receiver.Signal();
  receiver.AwaitFrozen();
  master().Stop();
  sender.Await();
  sender.Freeze();
  receiver.Resume();
  receiver.Await();
  sender.Resume();
  sender.Signal();
  receiver.Signal();
  receiver.Await();
}

TEST_P(Conformance, EagerSendToAFrozenPeerMayHaveArrived) {
  PeerProcess& peer = AddPeer(kB, [&] { Sync(kA); });
  Start();
  Sync(kB);
  peer.Freeze();
  const absl::Status status = SendPattern("x", 9, 1, {.to = kB, .timeout = absl::Milliseconds(30)});
  EXPECT_THAT(status, Fails(kDeadlineExceeded));
  EXPECT_EQ(MayHaveArrived(status), GetParam().eager);
}

TEST_P(Conformance, PeerFrozenBeforeTheLinkIsNamed) {
  ShortenHeartbeats();
  PeerProcess& peer = AddPeer(kB, [] {});
  Start();
  master().Stop();
  peer.Freeze();
  EXPECT_THAT(SendPattern("x", 9, 1, {.to = kB}),
              Fails(kUnavailable, "cannot reach", kB, "not delivered"));
  peer.Resume();
  EXPECT_OK(session().PathTo(kB));
}

TEST_P(Conformance, MessageLostWithItsSenderIsNotSkipped) {
  PeerProcess& sender = AddPeer(kB, [&] {
    const Data data = Pattern(kLarge, 1);
    const Future<void> never_pulled = session().Send("x", View(data), {.to = kA});
    ASSERT_OK(session().End("x", {.to = kA}).Wait());
    SignalTest();
    AwaitTest();
  });
  Start();
  sender.Await();
  const Future<Message> notice = session().Recv("other", {.source = kB});
  sender.Kill();
  EXPECT_THAT(notice.Wait(), Fails(kUnavailable));
  EXPECT_THAT(session().Recv("x", {.source = kB}).Wait(),
              Fails(kUnavailable, "the message was lost"));
}

TEST_P(Conformance, KilledPeerComesBackUnderItsName) {
  ShortenHeartbeats();
  PeerProcess& peer = AddPeer(kB, [&] {
    ExpectPattern("there", kLarge, 1, {.source = kA});
    ASSERT_OK(SendPattern("back", 9, 2, {.to = kA}));
    ASSERT_OK(session().End("back", {.to = kA}).Wait());
    SignalTest();
  });
  Start();
  for (int life = 0; life < 2; ++life) {
    if (life > 0) peer.Launch(master().address());  // Waits for the old name to come free.
    ASSERT_TRUE(Eventually([&] { return session().PathTo(kB).ok(); }));
    const Future<Message> back = session().Recv("back", {.source = kB});
    EXPECT_OK(SendPattern("there", kLarge, 1, {.to = kB}));
    EXPECT_EQ(BytesOf(Must(back.Wait()).tensor), Pattern(9, 2));
    peer.Await();
    peer.Kill();
  }
}

TEST_P(Conformance, DeathEndsAFailFastSessionButNoOther) {
  ShortenHeartbeats();
  join_options_.create.fail_fast = true;
  PeerProcess& victim = AddPeer(kB, [&] {
    const Session tolerant = Must(worker().Join("tolerant"));
    SignalTest();
    AwaitTest();
  });
  Start();
  Session tolerant = Must(worker().Join("tolerant"));
  const Future<Message> in_tolerant = tolerant.Recv("x", {.source = kAny});
  const Future<Message> in_fail_fast = session().Recv("x", {.source = kAny});
  victim.Await();
  victim.Kill();
  EXPECT_THAT(in_fail_fast.Wait(), Fails(kAborted, "fail-fast", kB, "died"));
  ASSERT_TRUE(Eventually([&] { return tolerant.Members("b").empty(); }));
  EXPECT_THAT(tolerant.Recv("x", {.source = kB}).Wait(), Fails(kUnavailable, kB, "died"));
  EXPECT_FALSE(in_tolerant.done());
}

}  // namespace
}  // namespace tensorferry
