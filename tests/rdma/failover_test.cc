// Rails that fail, and links that find their way back.

#include "tests/rdma/rdma_fixture.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// NOLINTNEXTLINE(bugprone-command-processor): the commands are our own.
void Shell(const std::string& command) { ASSERT_EQ(std::system(command.c_str()), 0) << command; }

class Failover : public SoftRoce {
 protected:
  // Calls `fault` while large and small messages are on their way in both directions, and returns
  // how many of them failed. The others must have the right bytes.
  static int TransferThrough(Session& a, Session& b, const std::function<void()>& fault) {
    struct Transfer {
      Data data, out;
      Future<void> sent;
      Future<Message> received;
    };
    std::list<Transfer> transfers;
    const auto add = [&](size_t size) {
      const bool back = transfers.size() % 3 == 2;
      Data data = Pattern(size, transfers.size());
      Data out(size);
      Future<void> sent = (back ? b : a).Send("x", View(data), {.to = back ? "a/0" : "b/0"});
      Future<Message> received =
          (back ? a : b).Recv("x", View(out), {.source = back ? "b/0" : "a/0"});
      transfers.push_back({std::move(data), std::move(out), std::move(sent), std::move(received)});
    };
    // The fault takes the guest a while, so new transfers keep coming until it has happened.
    add(kLarge);
    EXPECT_OK(transfers.front().received.Wait());
    std::future<void> faulted = std::async(std::launch::async, fault);
    for (auto oldest = transfers.begin();; ++oldest) {
      while (std::distance(oldest, transfers.end()) < 6) add(transfers.size() % 2 ? 1 << 20 : 900);
      if (faulted.wait_for(std::chrono::seconds(0)) == std::future_status::ready) break;
      if (!oldest->received.Wait().ok()) break;
    }
    faulted.get();
    int failed = 0;
    for (const Transfer& transfer : transfers) {
      const absl::Status received = transfer.received.Wait().status();
      const absl::Status sent = transfer.sent.Wait();
      EXPECT_TRUE(received.ok() ? transfer.out == transfer.data : !sent.ok());
      for (const absl::Status& status : {sent, received})
        EXPECT_TRUE(status.ok() || absl::IsUnavailable(status)) << status;
      failed += received.ok() && sent.ok() ? 0 : 1;
    }
    return failed;
  }

  static bool EventuallyOver(Session& a, const std::string& interface) {
    return Eventually([&] { return Must(a.PathTo("b/0")).interface == interface; });
  }
};

TEST_F(Failover, TransfersFinishOverTheOtherRailThenTcpAndTheLinkComesBack) {
  // Unless this is overridden, a keepalive meets the dead port, and UCX aborts.
  const ScopedVariable keepalive("UCX_KEEPALIVE_INTERVAL", "20ms");
  Session& a = JoinAsNewHost("a/0");
  Session& b = JoinAsNewHost("b/0");
  EXPECT_EQ(TransferThrough(a, b, [] { SetRail(0, /*up=*/false); }), 0);
  ExpectTransfer(a, "b/0", b, kLarge);
  Path path = Must(a.PathTo("b/0"));
  EXPECT_EQ(path.interface, "rxe1:1");
  EXPECT_THAT(path.fallback_reason, HasSubstr("an earlier connection failed: on /job:"));

  EXPECT_EQ(TransferThrough(a, b, [] { SetRail(1, /*up=*/false); }), 0);
  ExpectTransfer(a, "b/0", b, kLarge);
  path = Must(b.PathTo("a/0"));
  EXPECT_EQ(path.transport, Transport::kTcp);
  EXPECT_THAT(path.fallback_reason, HasSubstr("no RDMA port is active (rxe0:1 is DOWN"));

  for (int rail : {0, 1}) SetRail(rail, /*up=*/true);
  ASSERT_TRUE(EventuallyOver(a, "rxe0:1,rxe1:1"));
  EXPECT_THAT(Must(a.PathTo("b/0")).fallback_reason, testing::Not(HasSubstr("failed")));
  ExpectTransfer(b, "a/0", a, kLarge);
}

// Cables join rxe2 to rxe3, and rxe4 to rxe5. The second can lose every packet while both of its
// ports stay active.
class SilentRail : public Failover {
 protected:
  void SetUp() override {
    Failover::SetUp();
    if (IsSkipped()) return;
    if (ListRdmaPorts().size() == 2) {
      Shell(
          "for i in 2 4; do ip link add roce$i mtu 4200 type veth peer name roce$((i + 1)) mtu "
          "4200; "
          "done; for i in 2 3 4 5; do ip address add 10.77.$((i / 2 * 2)).$i/24 dev roce$i; "
          "/usr/bin/rdma link add rxe$i type rxe netdev roce$i; done");
    }
    Shell(
        "for i in 2 3 4 5; do echo 1 >/proc/sys/net/ipv4/conf/roce$i/accept_local; "
        "ip link set roce$i up; done");
    ASSERT_TRUE(Eventually([] { return std::ranges::all_of(ListRdmaPorts(), &RdmaPort::usable); }));
  }
  void TearDown() override {
    Failover::TearDown();
    if (!IsEmulated()) return;
    Shell(absl::StrCat("! ls -l /proc/", getpid(), "/fd | grep uverbs"));
    // Deleting a device can block for good in the guest's kernel.
    Shell("for i in 2 3 4 5; do ip link set roce$i down; done");
  }

  // Both addresses are this host's, so the kernel drops the packets unless it is told otherwise.
  static void SetSilent(bool silent) {
    for (const int end : {4, 5})
      std::ofstream(absl::StrCat("/proc/sys/net/ipv4/conf/roce", end, "/accept_local")) << !silent;
  }

  const ScopedVariable patient_{"UCX_RC_VERBS_TIMEOUT", "60s"};  // So that UCX reports nothing.
};

TEST_F(SilentRail, ReadsThatStallMoveToTheOtherRail) {
  Session& a = JoinAsNewHost("a/0", {.rdma = {.devices = {"rxe2", "rxe4"}}});
  Session& b = JoinAsNewHost("b/0", {.rdma = {.devices = {"rxe3", "rxe5"}}});
  ASSERT_EQ(Must(a.PathTo("b/0")).interface, "rxe2:1,rxe4:1");
  EXPECT_EQ(TransferThrough(a, b, [] { SetSilent(true); }), 0);
  ExpectTransfer(a, "b/0", b, 1 << 20);
  for (const Path& path : {Must(a.PathTo("b/0")), Must(b.PathTo("a/0"))}) {
    EXPECT_THAT(path.interface, testing::AnyOf("rxe2:1", "rxe3:1"));
    EXPECT_THAT(path.fallback_reason, AllOf(HasSubstr("has stopped reading"), HasSubstr("rxe5:1"),
                                            HasSubstr("is unused: no probe came through")));
  }
  SetSilent(false);
  ASSERT_TRUE(EventuallyOver(a, "rxe2:1,rxe4:1"));
  ExpectTransfer(b, "a/0", a, 1 << 20);
}

TEST_F(SilentRail, CancellingOneTransferFailsNoOther) {
  Session& a = JoinAsNewHost("a/0", {.rdma = {.devices = {"rxe2", "rxe4"}}});
  Session& b = JoinAsNewHost("b/0", {.rdma = {.devices = {"rxe3", "rxe5"}}});
  ExpectTransfer(a, "b/0", b, 1 << 20);
  SetSilent(true);
  const Data data = Pattern(1 << 20, 1);
  const Future<Message> doomed = b.Recv("doomed", {.source = "a/0"});
  const Future<Message> received = b.Recv("x", {.source = "a/0"});
  const Future<void> late =
      a.Send("doomed", View(data), {.to = "b/0", .timeout = absl::Seconds(2)});
  const Future<void> sent = a.Send("x", View(data), {.to = "b/0"});
  EXPECT_THAT(late.Wait(), Fails(kDeadlineExceeded));
  EXPECT_TRUE(BytesOf(Must(received.Wait()).tensor) == data);
  EXPECT_OK(sent.Wait());
  doomed.Cancel();
}

TEST_F(SilentRail, NewLinkWhoseBestRailIsDeadTakesASpare) {
  // Equal ports are spread over a host's workers by their local ranks.
  const ScopedVariable rank("RANK", "1");
  const ScopedVariable local_rank("LOCAL_RANK", "1");
  const ScopedVariable first_host("MASTER_ADDR", "localhost");
  SetSilent(true);
  const auto join = [&](const char* name, const char* others) -> Session& {
    const ScopedVariable devices("UCX_NET_DEVICES", others);
    return JoinAsNewHost(name, {.transport = Transport::kRdma, .rdma = {.rails = 1}});
  };
  Session& a = join("a/0", "^rxe3:1,rxe5:1");
  Session& b = join("b/0", "^rxe2:1,rxe4:1");
  ExpectTransfer(a, "b/0", b, 1 << 20);
  const Path path = Must(a.PathTo("b/0"));
  EXPECT_EQ(path.interface, "rxe2:1");
  EXPECT_THAT(path.fallback_reason, HasSubstr("from rxe4:1 to rxe5:1 is unused"));
}

// The idle links keep both ends' UCP workers alive, with whatever the failed probe left in them.
TEST_F(SilentRail, SmallMessagesNoticeItAndTheLinkComesBackBesideOthers) {
  Session& a = JoinAsNewHost("a/0", {.rdma = {.devices = {"rxe4"}}});
  Session& b = JoinAsNewHost("b/0", {.rdma = {.devices = {"rxe5"}}});
  Session& c = JoinAsNewHost("c/0", {.rdma = {.devices = {"rxe4"}}});
  for (Session* each : {&a, &b}) ASSERT_EQ(Must(each->PathTo("c/0")).transport, Transport::kRdma);
  ASSERT_EQ(Must(a.PathTo("b/0")).transport, Transport::kRdma);
  SetSilent(true);
  ExpectTransfer(a, "b/0", b, 10);
  const Path path = Must(a.PathTo("b/0"));
  EXPECT_EQ(path.transport, Transport::kTcp);
  EXPECT_THAT(path.fallback_reason, HasSubstr("nothing came through, although the peer is alive"));
  SetSilent(false);
  ASSERT_TRUE(EventuallyOver(a, "rxe4:1"));
  ExpectTransfer(a, "b/0", b, kLarge);
  ExpectTransfer(c, "b/0", b, kLarge);
}

TEST_F(Failover, WithRdmaRequiredLosingTheLastRailFailsWhatIsUnderWay) {
  const WorkerOptions options = {.transport = Transport::kRdma, .rdma = {.devices = {"rxe1"}}};
  Session& a = JoinAsNewHost("a/0", options);
  Session& b = JoinAsNewHost("b/0", options);
  EXPECT_GT(TransferThrough(a, b, [] { SetRail(1, /*up=*/false); }), 0);
  EXPECT_THAT(a.PathTo("b/0"), Fails(kUnavailable, "rxe1:1 is DOWN"));
}

TEST_F(Failover, WorkerThatStartedWithItsPortsDownMovesToThem) {
  for (int rail : {0, 1}) SetRail(rail, /*up=*/false);
  Session& a = JoinAsNewHost("a/0");
  Session& b = JoinAsNewHost("b/0");
  ExpectTransfer(a, "b/0", b, kLarge);
  EXPECT_EQ(Must(a.PathTo("b/0")).transport, Transport::kTcp);
  SetRail(1, /*up=*/true);
  ASSERT_TRUE(EventuallyOver(a, "rxe1:1"));
  ExpectTransfer(a, "b/0", b, kLarge);
}

// TENSORFERRY_TEST_WORKERS=46 makes it 1,035 links, which takes the guest minutes.
TEST_F(Failover, LinksThatAllOpenAtOnceDoNotFallBack) {
  const char* wanted = std::getenv("TENSORFERRY_TEST_WORKERS");
  const int count = wanted != nullptr ? std::stoi(wanted) : 8;
  const rlimit descriptors{1 << 16, 1 << 16};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &descriptors), 0);
  const ScopedVariable queue("UCX_IB_RX_QUEUE_LEN", "512");
  const ScopedVariable buffers("UCX_IB_RX_BUFS_GROW", "576");
  const ScopedVariable sends("UCX_IB_TX_BUFS_GROW", "128");
  std::vector<Session*> sessions(count);
  for (int i = 0; i < count; ++i)
    sessions[i] = &JoinAsNewHost(absl::StrCat("a/", i), {.rdma = {.rails = 1}});
  const Data data = Pattern(8, 1);
  std::vector<Future<void>> sent;
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < i; ++j) {
      sent.push_back(sessions[i]->Send(
          "x", View(data), {.to = absl::StrCat("a/", j), .timeout = absl::Minutes(20)}));
    }
  }
  for (const Future<void>& each : sent) ASSERT_OK(each.Wait());
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < i; ++j) {
      const Path path = Must(sessions[i]->PathTo(absl::StrCat("a/", j)));
      EXPECT_EQ(path.transport, Transport::kRdma) << path.fallback_reason;
    }
  }
}

}  // namespace
}  // namespace tensorferry
