// Broadcasts, and receives from a filter, among processes of which some freeze or die.

#include "tensorferry/errors.h"
#include "tests/conformance/trapped.h"

namespace tensorferry {
namespace {

constexpr char kB1[] = "/job:b/replica:0/task:1";
constexpr int64_t kRelayedRows = 2048;  // Many pieces.
constexpr int64_t kRelayed = kRelayedRows * kRow;

// Its rows have gaps, so that this CPU touches it on every transport.
class RelayedRows {
 public:
  explicit RelayedRows(size_t trap_offset) : memory_(2 * kRelayed, 2 * trap_offset) {}

  TensorView view() const { return {memory_.data(), {kRelayedRows, kRow}, {2 * kRow, 1}}; }
  void Overwrite() const { std::memset(memory_.data(), 0xff, 2 * kRelayed); }
  Data Gather() const {
    Data bytes(kRelayed);
    for (int64_t row = 0; row < kRelayedRows; ++row)
      std::memcpy(&bytes[row * kRow], memory_.data() + 2 * row * kRow, kRow);
    return bytes;
  }

 private:
  TrappedMemory memory_;
};

void ReceiveAndFreezeHalfWay(Session& session) {
  const RelayedRows out(kRelayed / 2);
  EXPECT_OK(session.Recv("x", out.view(), {.source = kA}).Wait());
}

TEST_P(Conformance, BroadcastsKeepTheirOrderAmongSendsInAnyLayout) {
  const Dims shape = {3, 130, 1031};
  std::mt19937 senders_random(1);
  const RandomLayout strided(senders_random, DType::kFloat32, shape);
  const Data odd = Pattern(7, 2);
  uint32_t seed = 10;
  for (const char* name : {kB, kB1, kC}) {
    AddPeer(name, [&, own_seed = ++seed] {
      std::mt19937 random(own_seed);
      RandomLayout out(random, DType::kFloat32, shape);
      const Data expected = out.MemoryAfterScatter(strided.Gather());
      Data odd_out(odd.size());
      const Future<Message> first = session().Recv("x", {.source = kA});
      const Future<Message> second =
          session().Recv("x", {{"big", out.view}, {"odd", View(odd_out)}}, {.source = "a/*"});
      Sync(kA);
      EXPECT_TRUE(BytesOf(Must(first.Wait()).tensor) == Pattern(kLarge, 1));
      EXPECT_EQ(Must(second.Wait()).meta, "note");
      EXPECT_TRUE(out.memory == expected);
      EXPECT_EQ(odd_out, odd);
      if (worker().name() == kC) ExpectPattern("x", 9, 3, {.source = kA});
      ExpectPattern("x", 7, 2, {.source = kA});
    });
  }
  Start();
  for (const char* name : {kB, kB1, kC}) Sync(name);
  const Data large = Pattern(kLarge, 1);
  const Data small = Pattern(9, 3);
  const std::array sent = {session().Broadcast("x", View(large)),
                           session().Broadcast("x", {{"odd", View(odd)}, {"big", strided.view}},
                                               {.to = {{"b/*", "c/0", kB}}, .meta = "note"}),
                           session().Send("x", View(small), {.to = kC}),
                           session().Broadcast("x", View(odd))};
  for (const Future<void>& each : sent) EXPECT_OK(each.Wait());
}

TEST_P(Conformance, BroadcastWaitsForALateReceiverThatDelaysNobodyElse) {
  const auto receive = [&] {
    ExpectPattern("x", kLarge, 1, {.source = kA});
    SignalTest();
  };
  PeerProcess& late = AddPeer(kB, [&] {
    AwaitTest();
    receive();
  });
  PeerProcess& prompt = AddPeer(kC, receive);
  Start();
  const Data data = Pattern(kLarge, 1);
  const Future<void> sent = session().Broadcast("x", View(data));
  prompt.Await();
  EXPECT_FALSE(sent.done());
  late.Signal();
  EXPECT_OK(sent.Wait());
}

TEST_P(Conformance, RelayThatFreezesOrDiesIsBypassed) {
  master_options_.heartbeat_interval = absl::Minutes(10);  // No timeout can be what frees the rest.
  PeerProcess& relay = AddPeer(kB, [&] {
    const RelayedRows out(kRelayed / 2);
    EXPECT_OK(session().Recv("x", out.view(), {.source = kA}).Wait());
    EXPECT_TRUE(out.Gather() == Pattern(kRelayed, 1));
    AwaitTest();
    const RelayedRows again(kRelayed / 2);
    std::ignore = session().Recv("x", again.view(), {.source = kA}).Wait();
  });
  const auto read_behind_it = [&] {
    for (int round = 0; round < 2; ++round) {
      AwaitTest();
      const Future<Message> received = session().Recv("x", {.source = kA});
      Sync(kA);
      EXPECT_TRUE(BytesOf(Must(received.Wait()).tensor) == Pattern(kRelayed, 1));
      SignalTest();
    }
  };
  const std::array<std::pair<PeerProcess*, const char*>, 2> readers = {
      {{&AddPeer(kB1, read_behind_it), kB1}, {&AddPeer(kC, read_behind_it), kC}}};
  Start();
  Data data = Pattern(kRelayed, 1);
  const auto start_readers = [&] {
    relay.AwaitFrozen();
    for (const auto& [reader, name] : readers) reader->Signal(), Sync(name);
  };

  Future<void> sent = session().Broadcast("x", Rows(data));
  start_readers();
  for (const auto& [reader, name] : readers) reader->Await();
  EXPECT_FALSE(sent.done());
  relay.Resume();
  EXPECT_OK(sent.Wait());

  relay.Signal();
  sent = session().Broadcast("x", Rows(data));
  start_readers();
  relay.Kill();
  EXPECT_THAT(sent.Wait(), Fails(kUnavailable, "1 of 3 receivers", kB, "the others hold it"));
  EXPECT_TRUE(MayHaveArrived(sent.Wait()));
}

TEST_P(Conformance, RelayGetsItsBufferBackWhileItsReaderIsFrozen) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& relay = AddPeer(kB, [&] {
    const RelayedRows out(kRelayed / 2);
    EXPECT_OK(session().Recv("x", out.view(), {.source = kA}).Wait());
    EXPECT_TRUE(out.Gather() == Pattern(kRelayed, 1));
    out.Overwrite();
    SignalTest();
  });
  PeerProcess& reader = AddPeer(kC, [&] {
    ASSERT_OK(session().PathTo(kB));
    Sync(kA);
    const RelayedRows out(kRelayed / 16);
    AwaitTest();
    const Future<Message> received = session().Recv("x", out.view(), {.source = kA});
    EXPECT_OK(session().Send("posted", TensorGroup(), {.to = kA}).Wait());
    EXPECT_OK(received.Wait());
    EXPECT_TRUE(out.Gather() == Pattern(kRelayed, 1));
  });
  Start();
  Sync(kC);
  Data data = Pattern(kRelayed, 1);
  const Future<void> sent = session().Broadcast("x", Rows(data));
  relay.AwaitFrozen();
  reader.Signal();
  // On a slow host the reader may bypass the relay, and freeze before it says so.
  const Future<Message> posted = session().Recv("posted", {.source = kC});
  posted.Wait(absl::Seconds(5)).IgnoreError();
  relay.Resume();
  reader.AwaitFrozen();
  relay.Await();
  reader.Resume();
  EXPECT_OK(posted.Wait());
  EXPECT_OK(sent.Wait());
}

TEST_P(Conformance, ReceiveThatGivesUpBehindAFrozenRelayLeavesItsMessage) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& relay = AddPeer(kB, [&] { ReceiveAndFreezeHalfWay(session()); });
  PeerProcess& reader = AddPeer(kC, [&] {
    AwaitTest();
    Sync(kA);
    // Its reads are open by the second Sync. On a very slow host it may have bypassed the relay.
    const Future<Message> first = session().Recv("x", {.source = kA});
    Sync(kA);
    Sync(kA);
    ASSERT_OK(session().Unreceive(first));
    ExpectPattern("x", kRelayed, 1, {.source = kA});
    SignalTest();
  });
  Start();
  Data data = Pattern(kRelayed, 1);
  const Future<void> sent = session().Broadcast("x", Rows(data));
  relay.AwaitFrozen();
  reader.Signal();
  for (int i = 0; i < 3; ++i) Sync(kC);
  reader.Await();
  relay.Resume();
  EXPECT_OK(sent.Wait());
}

TEST_P(Conformance, ReceiveThatGivesUpBehindAFrozenRelayKeepsTheOrder) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& relay = AddPeer(kB, [&] { ReceiveAndFreezeHalfWay(session()); });
  PeerProcess& reader = AddPeer(kC, [&] {
    AwaitTest();
    const Future<Message> first = session().Recv("x", {.source = kA});
    ExpectPattern("x", 9, 2, {.source = kA});
    Sync(kA);
    Sync(kA);
    first.Cancel();
    first.Wait().IgnoreError();
    Sync(kA);
    ExpectPattern("x", 9, 3, {.source = kA});
  });
  Start();
  Data data = Pattern(kRelayed, 1);
  const Future<void> sent = session().Broadcast("x", Rows(data));
  relay.AwaitFrozen();
  reader.Signal();
  ASSERT_OK(SendPattern("x", 9, 2, {.to = kC}));
  for (int i = 0; i < 3; ++i) Sync(kC);
  ASSERT_OK(SendPattern("x", 9, 3, {.to = kC}));
  relay.Resume();
  sent.Wait().IgnoreError();  // It is OK only if the reader had bypassed the relay by then.
}

TEST_P(Conformance, RelayWhoseProgramWritesItsBufferHarmsNoOtherReceiver) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& relay = AddPeer(kB, [&] {
    const RelayedRows out(kRelayed / 2);
    const Future<Message> received = session().Recv("x", out.view(), {.source = kA});
    // A second receive into the same memory, which the root sends once the first is half done.
    EXPECT_OK(
        session()
            .Recv("y", TensorView(static_cast<uint8_t*>(out.view().data), {kRow}), {.source = kA})
            .Wait());
    EXPECT_OK(received.Wait());
  });
  PeerProcess& reader = AddPeer(kC, [&] {
    AwaitTest();
    const Future<Message> received = session().Recv("x", {.source = kA});
    Sync(kA);
    EXPECT_TRUE(BytesOf(Must(received.Wait()).tensor) == Pattern(kRelayed, 1));
  });
  Start();
  Data data = Pattern(kRelayed, 1);
  const Future<void> sent = session().Broadcast("x", Rows(data));
  relay.AwaitFrozen();
  const Data other = Pattern(kRow, 2);
  const Future<void> overwrite = session().Send("y", View(other), {.to = kB});
  reader.Signal();
  Sync(kC);
  relay.Resume();
  EXPECT_OK(sent.Wait());
  EXPECT_OK(overwrite.Wait());
}

TEST_P(Conformance, RootThatFreezesOrDiesFailsEveryReceive) {
  ShortenHeartbeats();
  const auto broadcast = [&] {
    const RelayedRows source(kRelayed / 2);
    AwaitTest();
    std::ignore = session().Broadcast("x", source.view(), {.to = {{kA, kC}}}).Wait();
  };
  PeerProcess& killed = AddPeer(kB, broadcast);
  PeerProcess& frozen = AddPeer(kB1, broadcast);
  AddPeer(kC, [&] {
    for (const char* root : {kB, kB1})
      EXPECT_THAT(session().Recv("x", {.source = root}).Wait(), Fails(kUnavailable, root));
  });
  Start();
  Future<Message> received = session().Recv("x", {.source = kB});
  killed.Signal();
  killed.AwaitFrozen();
  killed.Kill();
  EXPECT_THAT(received.Wait(), Fails(kUnavailable, kB));

  received = session().Recv("x", {.source = kB1});
  frozen.Signal();
  frozen.AwaitFrozen();
  EXPECT_THAT(received.Wait(), Fails(kUnavailable, kB1));
  frozen.Kill();
}

TEST_P(Conformance, FilterTakesFromItsMembersWhileOthersAreFrozenOrDead) {
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& idle = AddPeer(kB, [] {});
  PeerProcess& sender = AddPeer(kB1, [&] {
    for (uint64_t seed = 1; seed <= 2; ++seed) {
      AwaitTest();
      ASSERT_OK(SendPattern("x", kLarge, seed, {.to = kA}));
    }
    ASSERT_OK(session().End("x", {.to = kA}).Wait());
  });
  AddPeer(kC, [&] {
    const Data data = Pattern(9, 3);
    const Future<void> sent = session().Send("x", View(data), {.to = kA});
    const Future<void> ended = session().End("y", {.to = kA});
    Sync(kA);
    EXPECT_OK(sent.Wait());
    EXPECT_OK(ended.Wait());
  });
  Start();
  Sync(kC);
  ASSERT_OK(session().PathTo(kB));
  const Future<Message> other_end = session().Recv("y", {.source = "b/*"});
  idle.Freeze();
  sender.Signal();
  ExpectPattern("x", kLarge, 1, {.source = "b/*"});
  const Future<Message> second = session().Recv("x", {.source = "/job:b"});
  idle.Kill();
  sender.Signal();
  EXPECT_EQ(Must(second.Wait()).source, kB1);
  EXPECT_EQ(EndOfStreamSource(session().Recv("x", {.source = "b/*"}).Wait().status()), kB1);
  EXPECT_THAT(session().Recv("x", {.source = "b/*", .timeout = absl::ZeroDuration()}).Wait(),
              Fails(kDeadlineExceeded, "from \"b/*\"", absl::StrCat("from ", kC, " is waiting")));
  EXPECT_FALSE(other_end.done());
  ExpectPattern("x", 9, 3, {.source = "c/*"});
}

}  // namespace
}  // namespace tensorferry
