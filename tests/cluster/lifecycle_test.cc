// Graceful stops, watchdogs, and masters that come back.

#include <filesystem>
#include <future>

#include "base/system.h"
#include "control/client/master_client.h"
#include "tests/cluster/local_cluster.h"
#include "tests/support/log_capture.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Lifecycle = LocalCluster;

bool IsDraining(Session& session) {
  return testing::Value(session.PathTo(session.worker_name()), Fails(kCancelled, "shutting down"));
}

TEST_F(Lifecycle, ShutdownRefusesNewTransfersAndLetsTheOthersFinish) {
  auto [a, b, from, to] = StartPair({.shutdown = {.drain_timeout = kLongWait}});
  const Data data = Pattern(kLarge, 1);
  const Future<void> sent = from.Send("x", View(data), {.to = kB0});
  ASSERT_OK(to.Send("held", TensorGroup(), {.to = kA0}).Wait());
  a.Shutdown();
  a.Shutdown();
  ASSERT_TRUE(Eventually([&from = from] { return IsDraining(from); }));
  EXPECT_THAT(to.Send("held", TensorGroup(), {.to = kA0}).Wait(),
              Fails(kUnavailable, kA0, "shutting down"));
  EXPECT_OK(from.Recv("held", {.source = kB0}).Wait());
  EXPECT_THAT(from.Recv("held", {.source = kB0}).Wait(), Fails(kCancelled, "shutting down"));
  EXPECT_THAT(a.Join("new"), Fails(kCancelled, "shutting down"));
  EXPECT_FALSE(a.AwaitStop(absl::ZeroDuration()));
  EXPECT_TRUE(BytesOf(Must(to.Recv("x", {.source = kA0}).Wait()).tensor) == data);
  EXPECT_OK(sent.Wait());
  EXPECT_TRUE(a.AwaitStop(kLongWait));
  EXPECT_OK(a.failure());
}

TEST_F(Lifecycle, NeitherAnAbsentCoordinatorNorAStuckTransferKeepsAWorker) {
  const LogCapture log;
  Worker a =
      StartWorker("a/0", {.shutdown = {true, absl::Milliseconds(50), absl::Milliseconds(50)}});
  Session session = Must(a.Join("s"));
  const Future<Message> stuck = session.Recv("never", {.source = kAny});
  a.Shutdown();
  EXPECT_TRUE(a.AwaitStop(kLongWait));
  EXPECT_THAT(stuck.Wait(), Fails(kCancelled, "stopped"));
  EXPECT_THAT(log.text(), testing::AllOf(HasSubstr("no coordinator"), HasSubstr("its drain: 1")));
}

TEST_F(Lifecycle, LameDuckWorksUntilTheCoordinatorsHookHasSucceeded) {
  RestartMaster({.heartbeat_interval = absl::Minutes(10)});  // It does not wait for the next.
  auto [a, b, from, to] = StartPair({.shutdown = {true, absl::InfiniteDuration()}});
  Client client = Connect();
  const Client::Hook failing = [](const auto&) { return absl::DataLossError("no checkpoint"); };
  EXPECT_THAT(client.Coordinate(failing, {absl::Milliseconds(50)}),
              Fails(kDeadlineExceeded, "lame"));

  a.Shutdown();
  EXPECT_THAT(client.Coordinate(failing), Fails(kDataLoss));
  EXPECT_TRUE(Must(client.Describe()).workers[0].lame_duck);
  EXPECT_THAT(Must(client.CreateSession("new")).members, ElementsAre(kB0));
  EXPECT_OK(
      client.Coordinate([&, &from = from, &to = to](const std::vector<std::string>& lame_ducks) {
        EXPECT_THAT(lame_ducks, ElementsAre(kA0));
        ExpectTransfer(from, kB0, to, kLarge);
        return absl::OkStatus();
      }));
  EXPECT_TRUE(a.AwaitStop(kLongWait));
  EXPECT_FALSE(b.AwaitStop(absl::ZeroDuration()));
}

TEST_F(Lifecycle, CoordinatorSparesALameDucksSuccessor) {
  Worker worker = StartWorker("a/0", {.shutdown = {true}});
  worker.Shutdown();
  EXPECT_OK(Connect().Coordinate([&](const auto&) {
    worker.Stop();
    worker = StartWorker("a/0");
    return absl::OkStatus();
  }));
  Session session = Must(worker.Join("s"));
  ExpectTransfer(session, kA0, session, 9);
}

TEST_F(Lifecycle, ClientShutsDownAWorkerAndTheMaster) {
  const Worker worker = StartWorker("a/0", {.shutdown = {true, absl::InfiniteDuration()}});
  Client client = Connect();
  EXPECT_THAT(client.ShutdownWorker("a/1"), Fails(kNotFound, "task:1"));
  EXPECT_OK(client.ShutdownWorker("a/0"));
  EXPECT_TRUE(worker.AwaitStop(kLongWait));
  EXPECT_OK(client.ShutdownMaster());
  EXPECT_TRUE(master_.AwaitStop(kLongWait));
  EXPECT_OK(master_.failure());
}

TEST_F(Lifecycle, WorkersWatchdogFiresOnlyOnceTheMasterIsSilent) {
  RestartMaster({.heartbeat_interval = absl::Minutes(10)});
  Worker armed = StartWorker("a/0", {.watchdog = absl::Seconds(1.5)});
  const Worker unarmed = StartWorker("a/1");
  Session session = Must(armed.Join("s"));
  const Future<Message> waiting = session.Recv("x", {.source = kAny});
  EXPECT_FALSE(armed.AwaitStop(absl::Seconds(2)));
  master_.Stop();
  EXPECT_TRUE(armed.AwaitStop(kLongWait));
  EXPECT_THAT(armed.failure(), Fails(kDeadlineExceeded, "watchdog", master_.address()));
  EXPECT_THAT(waiting.Wait(), Fails(kCancelled, "watchdog"));
  EXPECT_FALSE(unarmed.AwaitStop(absl::ZeroDuration()));
}

TEST_F(Lifecycle, MastersWatchdogFiresOnlyOnceNobodyCalls) {
  EXPECT_THAT(Master::Start({.watchdog = absl::Seconds(1)}), Fails(kInvalidArgument, "watchdog"));
  RestartMaster({.heartbeat_interval = absl::Milliseconds(100),
                 .heartbeat_misses = 100,
                 .watchdog = absl::Seconds(3)});
  Worker worker = StartWorker("a/0");
  EXPECT_FALSE(master_.AwaitStop(absl::Seconds(3.5)));
  worker.Stop();
  EXPECT_TRUE(master_.AwaitStop(kLongWait));
  EXPECT_THAT(master_.failure(), Fails(kDeadlineExceeded, "watchdog"));
}

TEST_F(Lifecycle, TokenGuardsTheMastersServiceAndTheWorkers) {
  const LogCapture log;
  const Credentials right{.token = "right-secret"};
  RestartMaster({.credentials = right});
  EXPECT_THAT(TryWorker("a/0"), Fails(kUnauthenticated, master_.address(), "needs a token"));
  EXPECT_THAT(TryWorker("a/0", {.credentials = {"wrong-secret"}}),
              Fails(kUnauthenticated, "wrong"));
  EXPECT_THAT(Connect().ShutdownMaster(), Fails(kUnauthenticated));
  auto [a, b, from, to] = StartPair({.credentials = right}, {.credentials = {" right-secret\r\n"}});
  ExpectTransfer(from, kB0, to, kLarge);
  EXPECT_THAT(DescribeWorkers({a.address()}, Trust(), After(kLongWait)),
              ElementsAre(Fails(kUnauthenticated, "needs a token")));
  EXPECT_THAT(log.text(), testing::Not(HasSubstr("-secret")));
}

TEST_F(Lifecycle, TokenIsNotGivenToAMasterWithout) {
  EXPECT_THAT(TryWorker("a/0", {.credentials = {"secret"}}),
              Fails(kUnauthenticated, master_.address(), "it has no token"));
}

TEST_F(Lifecycle, CallerLearnsThatARestartedMasterHasAnotherToken) {
  Client open = Connect();
  ASSERT_TRUE(open.ListDevices().ok());
  RestartMaster({.credentials = {"first"}});
  EXPECT_THAT(open.ListDevices(), Fails(kUnauthenticated, "needs a token"));

  Client guarded = Must(Client::Connect(
      {.master = master_.address(), .timeout = kLongWait, .credentials = {"first"}}));
  ASSERT_TRUE(guarded.ListDevices().ok());
  RestartMaster({.credentials = {"second"}});
  EXPECT_THAT(guarded.ListDevices(), Fails(kUnauthenticated, "the token is wrong"));
  RestartMaster({.credentials = {"first"}});
  EXPECT_TRUE(guarded.ListDevices().ok());
}

class StateDir : public LocalCluster {
 protected:
  StateDir() { Restart(); }
  ~StateDir() override {
    master_.Stop();
    std::filesystem::remove_all(folder_);
  }

  void Restart() { RestartMaster({.state_dir = folder_ / "state"}); }

  const std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / absl::StrCat("tensorferry-", RandomId());
};

TEST_F(StateDir, SessionsGoOnAndTakeInAThirdWorker) {
  auto [a, b, from, to] = StartPair();
  MemberWatch watch = from.Watch();
  ExpectTransfer(from, kB0, to, 9);
  const Future<Message> waiting = to.Recv("y", {.source = "c/0"});
  auto meeting = std::async(std::launch::async, [&from = from] { return from.Barrier("b"); });
  master_.Stop();
  ExpectTransfer(from, kB0, to, kLarge);
  Restart();
  EXPECT_OK(to.Barrier("b"));
  EXPECT_OK(meeting.get());

  Worker c = StartWorker("c/0");
  Session third = Must(c.Join("s"));
  EXPECT_OK(third.Send("y", TensorGroup(), {.to = kB0}).Wait());
  EXPECT_OK(waiting.Wait());
  EXPECT_EQ(Must(watch.Next()).name, third.worker_name());
  EXPECT_EQ(Must(Connect().Describe()).sessions.at(0).version, 3);
}

TEST_F(StateDir, SessionMadeRightAfterARestartHasEveryWorker) {
  const Worker worker = StartWorker("a/0");
  Restart();
  EXPECT_THAT(Must(Connect().CreateSession("s")).members, ElementsAre(kA0));
}

TEST_F(StateDir, WhatHappenedWhileTheMasterWasDownIsMadeGood) {
  auto [a, b, stays, leaves] = StartPair();
  MemberWatch watch = stays.Watch();
  master_.Stop();
  leaves.Leave();
  Restart();
  EXPECT_EQ(Must(watch.Next()).kind, MemberChange::Kind::kLeft);
  EXPECT_THAT(stays.Members(), ElementsAre(kA0));
}

TEST_F(StateDir, WorkersThatKnowMoreThanAnOldCopyCorrectIt) {
  Worker a = StartWorker("a/0");
  Worker b = StartWorker("b/0");
  Session kept = Must(a.Join("s"));
  std::filesystem::copy(folder_ / "state", folder_ / "copy");
  const Session forgotten = Must(b.Join("s"));
  Session lost = Must(a.Join("newer"));
  RestartMaster({.state_dir = folder_ / "copy"});
  EXPECT_THAT(lost.Recv("x", {.source = kAny}).Wait(), Fails(kAborted, "newer", "restart"));
  ASSERT_TRUE(
      Eventually([&] { return kept.Members().size() == 1 && forgotten.Members().empty(); }));
  EXPECT_GT(Must(Connect().Describe()).sessions.at(0).version, 2);
  Session again = Must(b.Join("s"));
  ExpectTransfer(again, kA0, kept, kLarge);
}

TEST_F(StateDir, RequestSentAgainAfterARestartIsNotExecutedAgain) {
  Worker a = StartWorker("a/0");
  const Session session = Must(a.Join("held"));
  MasterClient master(Must(MasterClient::ParseAddress(master_.address())), Trust());
  const WaitLimit wait_limit{After(kLongWait)};
  v1::CreateSessionRequest create;
  create.set_request_id(1);
  create.set_name("s");
  v1::CloseSessionRequest close;
  close.set_request_id(2);
  close.set_name("s");
  const uint64_t id = Must(master.Call(create, wait_limit)).session().id();
  ASSERT_OK(master.Call(close, wait_limit));
  ASSERT_OK(Connect().CreateSession("s"));
  for (int life = 0; life < 2; ++life) {
    EXPECT_EQ(Must(master.Call(create, wait_limit)).session().id(), id);
    EXPECT_OK(master.Call(close, wait_limit));
    EXPECT_OK(Connect().ListDevices("s"));
    Restart();
  }
}

}  // namespace
}  // namespace tensorferry
