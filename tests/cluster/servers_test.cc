#include <dlfcn.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <future>

#include "control/master/master_server.h"
#include "dataplane/backends/ucx/context.h"
#include "dataplane/hardware/rdma_ports.h"
#include "tests/cluster/local_cluster.h"
#include "tests/support/log_capture.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using Servers = LocalCluster;

TEST(MasterServer, StartAndStopAreRepeatableButStopIsFinal) {
  MasterServer server({{"127.0.0.1", 0}, Trust(), 1s, 5, 60s});
  ASSERT_OK(server.Start());
  const int port = server.address().port;
  EXPECT_NE(port, 0);
  EXPECT_OK(server.Start());
  EXPECT_EQ(server.address().port, port);
  EXPECT_FALSE(server.AwaitStop(absl::ZeroDuration()));
  auto waiter = std::async(std::launch::async, [&] { return server.AwaitStop(kLongWait); });
  server.Stop();
  server.Stop();
  EXPECT_TRUE(waiter.get());
  EXPECT_THAT(server.Start(), Fails(kFailedPrecondition));
}

TEST_F(Servers, ListeningIsRefusedOnABusyPortAndBeyondLoopback) {
  EXPECT_THAT(Master::Start({.listen = master_.address()}).status().ToString(),
              HasSubstr("already in use"));
  EXPECT_THAT(Master::Start({.listen = "0.0.0.0:0"}), Fails(kFailedPrecondition, "--insecure"));
  EXPECT_THAT(TryWorker("a/0", {.listen = "0.0.0.0"}), Fails(kFailedPrecondition, "--insecure"));
}

TEST_F(Servers, FixtureKeepsAStoppedMastersPortFromOtherTests) {
  master_.Stop();
  const HostPort address = Must(HostPort::Parse(master_.address(), 0));
  EXPECT_THAT(CheckCanListen(address, ReuseAddress::kNo).ToString(), HasSubstr("already in use"));
  EXPECT_OK(Master::Start({.listen = master_.address()}));
}

TEST_F(Servers, WorkerWaitsForAnAbsentMasterUntilItsDeadline) {
  master_.Stop();
  auto early = std::async(std::launch::async, [&, address = master_.address()] {
    return Worker::Start({.name = "a/0", .master = address, .timeout = kLongWait});
  });
  EXPECT_THAT(TryWorker("a/1", {.timeout = absl::Milliseconds(300)}),
              Fails(kDeadlineExceeded, master_.address()));
  RestartMaster();
  EXPECT_OK(early.get());
}

TEST_F(Servers, CallerThatGivesUpOnASlowServerLeavesNoConnectionOpen) {
  const FileDescriptor listener = Must(Listen({"127.0.0.1", 0}));
  const std::string address = absl::StrCat("127.0.0.1:", BoundPort(listener));
  std::stop_source give_up;
  auto worker = std::async(std::launch::async, [&] {
    return TryWorker("a/0", {.master = address, .cancel = give_up.get_token()});
  });
  FileDescriptor connection;
  std::array<char, 4096> bytes{};
  const auto receive = [&] {
    return recv(connection.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  };
  ASSERT_TRUE(Eventually([&] {
    if (!connection.valid()) connection = FileDescriptor(accept(listener.get(), nullptr, nullptr));
    return receive() > 0;
  }));
  give_up.request_stop();
  EXPECT_THAT(worker.get(), Fails(kCancelled));
  const std::array<char, 9> empty_http2_settings = {0, 0, 0, 4};
  send(connection.get(), empty_http2_settings.data(), empty_http2_settings.size(), MSG_NOSIGNAL);
  EXPECT_TRUE(Eventually([&] {
    const ssize_t count = receive();
    return count == 0 || (count < 0 && errno == ECONNRESET);
  }));
}

TEST_F(Servers, CleanStopFreesTheNameAtOnce) {
  RestartMaster({.heartbeat_interval = absl::Minutes(10)});
  Worker worker = StartWorker("a/0");
  EXPECT_THAT(TryWorker("a/0", {.timeout = absl::Seconds(1)}),
              Fails(kAlreadyExists, worker.address()));
  worker.Stop();
  worker.Stop();
  EXPECT_TRUE(worker.AwaitStop());
  EXPECT_THAT(worker.Join("s"), Fails(kCancelled, "stopped"));
  EXPECT_OK(TryWorker("a/0"));
}

TEST_F(Servers, AfterAMasterRestartOldSessionsFailAndWorkersRegisterAgain) {
  Worker a = StartWorker("a/0");
  Worker b = StartWorker("b/0");
  Session old = Must(a.Join("s"));
  const Future<Message> waiting = old.Recv("x", {.source = kAny});
  RestartMaster();
  EXPECT_THAT(waiting.Wait(), Fails(kAborted, "\"s\"", "master restarted"));
  Session from = Must(a.Join("s"));
  Session to = Must(b.Join("s"));
  ExpectTransfer(from, "b/0", to, kLarge);
}

TEST_F(Servers, StoppingTheMasterFirstAndTheWorkerWithReceivesPending) {
  Worker a = StartWorker("a/0");
  Worker b = StartWorker("b/0");
  Session from = Must(a.Join("s"));
  Session to = Must(b.Join("s", {.wait_for = {{"a", 1}}}));
  ExpectTransfer(from, "b/0", to, 9);
  master_.Stop();
  ExpectTransfer(from, "b/0", to, kLarge);
  const Future<Message> here = from.Recv("x", {.source = "b/0"});
  const Future<Message> there = to.Recv("x", {.source = "a/0"});
  a.Stop();
  EXPECT_THAT(here.Wait(), Fails(kCancelled, "this worker has stopped"));
  EXPECT_THAT(there.Wait(), Fails(kUnavailable, "/job:a/replica:0/task:0 has stopped"));
}

TEST_F(Servers, CallbacksRunInOrderOnTheCallbackThreadAndHoldUpNoTransfer) {
  std::promise<void> unblock;
  std::promise<std::string> second_thread;
  std::future<void> unblocked = unblock.get_future();
  std::future<std::string> thread_name = second_thread.get_future();
  std::atomic<bool> first_returned = false;
  auto [a, b, from, to] = StartPair();
  const Future<Message> first = from.Recv("first", {.source = kAny});
  const Future<Message> second = from.Recv("second", {.source = kAny});
  second.OnDone([&] {
    EXPECT_TRUE(first_returned);
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    second_thread.set_value(name.data());
  });
  first.OnDone([&] { first_returned = unblocked.wait_for(60s) == std::future_status::ready; });
  for (const Future<Message>* receive : {&first, &second}) {
    receive->Cancel();
    EXPECT_THAT(receive->Wait(), Fails(kCancelled));
  }
  ExpectTransfer(from, kB0, to, kLarge);
  std::thread::id ran_on;
  first.OnDone([&] { ran_on = std::this_thread::get_id(); });
  EXPECT_EQ(ran_on, std::this_thread::get_id());
  unblock.set_value();
  EXPECT_EQ(thread_name.get(), "ferry-callback");
}

TEST_F(Servers, OnlyAWaitThatRanOutIsStillPending) {
  Worker worker = StartWorker("a/0");
  Session session = Must(worker.Join("s"));
  const Future<Message> pending = session.Recv("x", {.source = kAny});
  const absl::Status wait = pending.Wait(absl::Milliseconds(1)).status();
  EXPECT_THAT(wait, Fails(kDeadlineExceeded));
  EXPECT_TRUE(IsStillPending(wait));
  EXPECT_FALSE(pending.done());

  const absl::Status transfer =
      session.Recv("y", {.source = kAny, .timeout = absl::Milliseconds(1)})
          .Wait(kLongWait)
          .status();
  EXPECT_THAT(transfer, Fails(kDeadlineExceeded));
  EXPECT_FALSE(IsStillPending(transfer));
}

TEST_F(Servers, CallbackMayWaitAndMayStopItsWorker) {
  Worker worker = StartWorker("a/0");
  Session session = Must(worker.Join("s"));
  const Future<Message> expiring =
      session.Recv("never", {.source = kAny, .timeout = absl::Milliseconds(20)});
  std::promise<void> returned;
  expiring.OnDone([&] {
    ExpectTransfer(session, "a/0", session, kLarge);
    worker.Stop();
    returned.set_value();
  });
  returned.get_future().wait();
  EXPECT_TRUE(worker.AwaitStop(kLongWait));
}

TEST_F(Servers, CallbackMayOwnItsWorker) {
  auto worker = std::make_shared<Worker>(StartWorker("a/0"));
  Session session = Must(worker->Join("s"));
  const Future<Message> expiring =
      session.Recv("never", {.source = kAny, .timeout = absl::Milliseconds(20)});
  expiring.OnDone([owner = std::move(worker)] {});
  EXPECT_TRUE(Eventually([&] { return Must(Connect().ListDevices()).empty(); }));
}

TEST_F(Servers, AdvertisedAddressTakesTheBoundPortAndAWrongOneFailsPromptly) {
  Worker a = StartWorker("a/0");
  Worker named = StartWorker("b/0", {.advertise = "localhost:%port%"});
  EXPECT_THAT(named.address(), testing::MatchesRegex("localhost:[1-9][0-9]*"));
  const ReservedPort unused;
  Worker wrong = StartWorker("c/0", {.advertise = unused.address()});
  Session from = Must(a.Join("s"));
  Session to = Must(named.Join("s"));
  const Session unreachable = Must(wrong.Join("s"));
  EXPECT_THAT(from.PathTo("c/0"), Fails(kUnavailable, "/job:c/replica:0/task:0", unused.address()));
  ExpectTransfer(from, "b/0", to, 9);
}

TEST_F(Servers, TransportIsChosenLinkByLink) {
  std::vector<Worker> workers;
  std::vector<Session> sessions;
  for (Transport transport :
       {Transport::kAuto, Transport::kAuto, Transport::kTcp, Transport::kShm}) {
    workers.push_back(StartWorker(absl::StrCat("a/", workers.size()), {.transport = transport}));
    sessions.push_back(Must(workers.back().Join("s")));
  }
  EXPECT_EQ(Must(sessions[0].PathTo("a/1")).transport, Transport::kShm);
  const Path path = Must(sessions[0].PathTo("a/2"));
  EXPECT_EQ(path.transport, Transport::kTcp);
  EXPECT_THAT(path.fallback_reason,
              HasSubstr("shm: on /job:a/replica:0/task:2, the transport is set to tcp"));
  EXPECT_THAT(sessions[2].PathTo("a/3"),
              Fails(kFailedPrecondition, "no transport connects", "set to shm", "set to tcp"));
  EXPECT_EQ(Must(Connect().Describe()).workers[0].links.size(), 2);
}

TEST_F(Servers, WhatIsNotThereIsAnError) {
  EXPECT_THAT(TryWorker("a/0", {.rdma = {.service_level = 16}}),
              Fails(kInvalidArgument, "service level"));
  if (ListRdmaPorts().empty())
    EXPECT_THAT(TryWorker("a/0", {.transport = Transport::kRdma}),
                Fails(kFailedPrecondition, "rdma: there is no RDMA device"));
  EXPECT_THAT(TryWorker("a/0", {.data_interface = "nothing0"}), Fails(kNotFound, "nothing0", "lo"));
}

TEST_F(Servers, UsersUcxVariablesWinUnlessTheyWouldBreakAPromise) {
  const LogCapture log;
  const ScopedVariable backend("TENSORFERRY_BACKEND", "ucx-tcp");
  Worker plain = StartWorker("a/0");
  Session from = Must(plain.Join("s"));
  {
    const ScopedVariable transports("UCX_TLS", "^sm,ib");
    const ScopedVariable blocking("UCX_TCP_CONN_NB", "n");
    Worker restricted = StartWorker("b/0");
    Session to = Must(restricted.Join("s"));
    ExpectTransfer(from, "b/0", to, kLarge);
    EXPECT_THAT(Must(from.PathTo("b/0")).fallback_reason,
                HasSubstr("UCX_TLS=^sm,ib leaves out sysv"));
    EXPECT_THAT(log.text(), HasSubstr("UCX_TCP_CONN_NB=n is overridden"));
  }
  const ScopedVariable segments("UCX_TCP_TX_SEG_SIZE", "1M");
  Worker different = StartWorker("c/0", {.transport = Transport::kTcp});
  Session session = Must(different.Join("s"));
  EXPECT_THAT(session.PathTo("a/0"), Fails(kFailedPrecondition, "segments of", "1048576"));
}

TEST_F(Servers, ForkedChildNeitherUsesNorBreaksItsParentsWorker) {
  std::optional<Worker> a = StartWorker("a/0");
  Worker b = StartWorker("b/0");
  std::optional<Session> from = Must(a->Join("s"));
  Session to = Must(b.Join("s"));
  ExpectTransfer(*from, "b/0", to, 9);
  Future<Message> pending = from->Recv("y", {.source = "b/0"});
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(from->End("x", {.to = "b/0"}).Wait()) &&
                         absl::IsFailedPrecondition(pending.Wait().status());
    pending = {};
    from.reset();
    a.reset();
    master_.Stop();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  ExpectTransfer(*from, "b/0", to, kLarge);
}

TEST_F(Servers, SignalHandlersStayTheProgramsOwn) {
  const Worker worker = StartWorker("a/0");
  for (int signal : {SIGHUP, SIGSEGV, SIGBUS, SIGILL, SIGFPE}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    Dl_info owner{};
    if (dladdr(reinterpret_cast<void*>(action.sa_handler), &owner) == 0) owner.dli_fname = "";
    EXPECT_THAT(owner.dli_fname, testing::Not(HasSubstr("libucs"))) << signal;
  }
}

TEST(Ucx, IsTheVersionThatThisRunIsMeantFor) {
  const char* expected = std::getenv("TENSORFERRY_TEST_UCX");
  if (expected == nullptr) GTEST_SKIP() << "this run is against whichever UCX the build found";
  EXPECT_EQ(absl::StrCat(LoadedUcxVersion().major, ".", LoadedUcxVersion().minor), expected);
}

}  // namespace
}  // namespace tensorferry
