// What happens when two workers' views of a session differ, and when a link is hard to make.

#include "dataplane/transport/backend.h"
#include "tests/cluster/node.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

class TwoNodes : public testing::Test {
 protected:
  const Data data_ = Pattern(100, 1);
  Node a_{{"a"}, 1};
  Node b_{{"b"}, 2};
};

TEST_F(TwoNodes, MessageBeforeItsSessionIsHeldAndThenServed) {
  a_.Learn({a_.member, b_.member}, 2);
  const Future<void> sent = a_.Send(View(data_), "b/0");
  ASSERT_TRUE(Eventually([&] { return !b_.Links().empty(); }));
  b_.Learn({b_.member}, 1);  // Still older than what the sender knows.
  EXPECT_THAT(sent.Wait(absl::Milliseconds(50)), Fails(kDeadlineExceeded));
  b_.Learn({a_.member, b_.member}, 2);
  EXPECT_OK(sent.Wait());
  EXPECT_EQ(BytesOf(Must(b_.Recv({.source = "a/0"}).Wait()).tensor), data_);
}

TEST_F(TwoNodes, MessageAfterItsSessionIsRefusedAndCreatesNothing) {
  a_.Learn({a_.member, b_.member});
  b_.Learn({a_.member, b_.member});
  b_.Leave();
  EXPECT_THAT(a_.Send(View(data_), "b/0").Wait(),
              Fails(kUnavailable, "the peer left", "not delivered"));
  const ProgressEngine::Lock lock(*b_.engine);
  EXPECT_TRUE(b_.sessions.List().empty());
}

TEST_F(TwoNodes, StrangerToTheSessionIsRefused) {
  a_.Learn({a_.member, b_.member});
  b_.Learn({b_.member});
  EXPECT_THAT(a_.Send(View(data_), "b/0").Wait(), Fails(kAborted, "as a member", "not delivered"));
}

TEST_F(TwoNodes, StaleIncarnationIsAborted) {
  v1::Member stale = b_.member;
  stale.set_id(9);
  stale.mutable_worker()->set_incarnation(9);
  a_.Learn({a_.member, stale});
  EXPECT_THAT(a_.Send(View(data_), "b/0").Wait(), Fails(kAborted, "incarnation is gone"));
}

TEST_F(TwoNodes, ReplacedMemberAbortsWhatWaitedForTheOldOne) {
  a_.Learn({a_.member, b_.member});
  const Future<Message> waiting = a_.Recv({.source = "b/0"});
  const Node successor({"b"}, 3);
  a_.Learn({a_.member, successor.member}, 2);
  EXPECT_THAT(waiting.Wait(), Fails(kAborted, "stale"));
}

TEST_F(TwoNodes, LinkNeedsItsOwnSecretAndNotAnotherDiallers) {
  b_.member.set_link_secret(Node::Secret(2, /*dialler=*/3));
  a_.Learn({a_.member, b_.member});
  EXPECT_THAT(a_.Send(View(data_), "b/0").Wait(), Fails(kPermissionDenied, "secret"));
}

TEST_F(TwoNodes, DevicesThatBothEndsNameKeepMessagesApart) {
  a_.Learn({a_.member, b_.member});
  b_.Learn({a_.member, b_.member});
  const Data other = Pattern(100, 2);
  ASSERT_OK(a_.Send(View(data_), "b/0/cpu:1").Wait());
  ASSERT_OK(a_.Send(View(other), "b/0/cpu:0").Wait());
  EXPECT_EQ(BytesOf(Must(b_.Recv({.source = "a/0", .device = "cpu:0"}).Wait()).tensor), other);
  const Tensor placed = Must(b_.Recv({.source = "a/0"}).Wait()).tensor;
  EXPECT_EQ(BytesOf(placed), data_);
  EXPECT_EQ(placed.view().device.index, 1);
}

TEST(Dialling, BothEndsAtOnceMakeOneLink) {
  const Data data = Pattern(100, 1);
  for (int round = 0; round < 10; ++round) {
    Node a({"a"}, 1 + round % 2);
    Node b({"b"}, 2 - round % 2);
    a.Learn({a.member, b.member});
    b.Learn({a.member, b.member});
    for (const Future<void>& sent : {a.Send(View(data), "b/0"), b.Send(View(data), "a/0")})
      ASSERT_OK(sent.Wait());
    EXPECT_EQ(a.Links().size(), 1);
  }
}

void StopPeersWhileTheyConnect(Transport transport) {
  const auto only = [transport](ProgressEngine& engine) {
    return Must(Transports::Open(engine, transport, {{Must(RouteTo("127.0.0.1"))}}));
  };
  Node survivor({"a"}, 1000, only);
  for (int round = 1; round <= 300; ++round) {
    std::optional<Node> brief;
    brief.emplace(WorkerName{"b"}, round % 2 == 0 ? round : 2000 + round, only);
    brief->Learn({survivor.member, brief->member}, round);
    survivor.Learn({survivor.member, brief->member}, round);
    const Future<Message> received = survivor.Recv({.source = "b/0"});
    // Not a wait for anything: it chooses the moment.
    std::this_thread::sleep_for(std::chrono::microseconds(10 * round));
    brief.reset();
    ASSERT_THAT(received.Wait(), Fails(kUnavailable, "/job:b/"));
  }
}

TEST(Dialling, StoppingAtAnyMomentOfItHarmsNeitherEnd) {
  for (Transport transport : {Transport::kShm, Transport::kTcp})
    StopPeersWhileTheyConnect(transport);
  const ScopedVariable backend("TENSORFERRY_BACKEND", "ucx-tcp");
  StopPeersWhileTheyConnect(Transport::kTcp);
}

// Connects, and then carries nothing.
class SilentBackend : public TransportBackend {
  struct SilentConnection : RemoteConnection {
    size_t max_send_size() const override { return 4096; }
    bool busy() const override { return false; }
    void SendPacket(Bytes) override {}
    void SendChunk(const ChunkHeader&, Bytes) override {}
    void Close(std::function<void()> released) override {
      listener_.reset();
      released();
    }
    std::string address() const override { return "nowhere"; }
    absl::Status Connect(std::string_view) override { return absl::OkStatus(); }
  };

  absl::StatusOr<OpenedConnection> Open(const LinkEnds& /*ends*/) override {
    return OpenedConnection{std::make_shared<SilentConnection>()};
  }
  Capabilities capabilities() const override { return {}; }
  std::string Describe() const override { return ""; }
  absl::Status CanReach(const LinkEndInfo&, const LinkEndInfo&) const override {
    return absl::OkStatus();
  }
  bool idle() const override { return true; }
};

TEST(Probing, SilentTransportFallsToTheNextAndIsRecorded) {
  const auto open = [](ProgressEngine& engine) {
    static const BackendFactory silent = {[](ProgressEngine&, const BackendOptions&) {
      return absl::StatusOr<std::unique_ptr<TransportBackend>>(std::make_unique<SilentBackend>());
    }};
    const RegisteredBackend backends[] = {{"silent", Transport::kShm, silent},
                                          RegisteredBackends().back()};
    return Must(
        Transports::Open(engine, Transport::kAuto, {{Must(RouteTo("127.0.0.1"))}}, backends));
  };
  const Data data = Pattern(100, 1);
  Node a({"a"}, 1, open);
  Node b({"b"}, 2, open);
  a.Learn({a.member, b.member});
  b.Learn({a.member, b.member});
  ASSERT_OK(a.Send(View(data), "b/0").Wait());
  EXPECT_EQ(a.Links().at(0).transport(), v1::TRANSPORT_TCP);
  EXPECT_THAT(a.Links().at(0).fallback_reason(),
              testing::ContainsRegex("^shm: .*no probe came through"));
}

}  // namespace
}  // namespace tensorferry
