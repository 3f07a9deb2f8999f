// Barriers, watches, cluster definitions, resets and limits.

#include <future>

#include "tests/cluster/local_cluster.h"
#include "worker/worker_runtime.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using enum MemberChange::Kind;

constexpr char kPs0[] = "/job:ps/replica:0/task:0";
constexpr char kPs1[] = "/job:ps/replica:0/task:1";

std::future<absl::Status> Meet(Session& session, const BarrierOptions& options = {}) {
  return std::async(std::launch::async,
                    [&session, options] { return session.Barrier("b", options); });
}

using Coordination = ThreeWorkers;

class InASession : public Coordination {
 protected:
  // Returns once a0 and a1 are known to wait, and b0 no longer does.
  std::vector<std::future<absl::Status>> TwoWait() {
    std::vector<std::future<absl::Status>> waiting;
    for (Session* session : {&s0_, &s1_}) waiting.push_back(Meet(*session));
    EXPECT_TRUE(Eventually([&] {
      return testing::Value(s2_.Barrier("b", {.timeout = absl::ZeroDuration()}),
                            Fails(kDeadlineExceeded, "missing: /job:c/replica:0/task:0"));
    }));
    return waiting;
  }

  Session s0_ = Must(a0_.Join("s"));
  Session s1_ = Must(a1_.Join("s"));
  Session s2_ = Must(b0_.Join("s"));
};

TEST_F(InASession, NobodyPassesABarrierBeforeAllHaveComeRoundAfterRound) {
  std::atomic<int> arrivals = 0;
  std::vector<std::jthread> threads;
  for (Session* session : {&s0_, &s1_, &s2_}) {
    threads.emplace_back([&arrivals, session] {
      for (int round = 1; round <= 50; ++round) {
        ++arrivals;
        ASSERT_OK(session->Barrier("step"));
        ASSERT_GE(arrivals, 3 * round);
      }
    });
  }
}

TEST_F(InASession, BarrierNamesWhoIsMissingAndNotWhoGaveUpBefore) {
  auto later = Meet(s0_, {.timeout = absl::Milliseconds(900)});
  const absl::Status first = s1_.Barrier("b", {.timeout = absl::Milliseconds(300)});
  EXPECT_THAT(first, Fails(kDeadlineExceeded, "barrier \"b\" in session \"s\"", kB0));
  EXPECT_THAT(later.get(), Fails(kDeadlineExceeded, absl::StrCat("missing: ", kB0)));
}

TEST_F(InASession, BarrierOfOneJobLeavesTheOthersOut) {
  auto other = Meet(s0_, {.job = "a"});
  EXPECT_OK(s1_.Barrier("b", {.job = "a"}));
  EXPECT_OK(other.get());
  EXPECT_THAT(s2_.Barrier("b", {.job = "a"}), Fails(kInvalidArgument, "not of the job"));
  EXPECT_THAT(s2_.Barrier(""), Fails(kInvalidArgument, "barrier's name"));
}

TEST_F(InASession, BarrierFailsWhenAMemberDepartsOrTheSessionEnds) {
  Worker absent = StartWorker("c/0");
  Session its = Must(absent.Join("s"));
  auto waiting = TwoWait();
  its.Leave();
  for (auto& each : waiting) EXPECT_THAT(each.get(), Fails(kUnavailable, "/job:c/", "left"));
  its = Must(absent.Join("s"));
  waiting = TwoWait();
  ASSERT_OK(its.Close());
  EXPECT_OK(its.Close());
  for (auto& each : waiting) EXPECT_THAT(each.get(), Fails(kAborted, "closed"));
}

TEST_F(InASession, WhoComesLateToAFailedBarrierIsToldOnce) {
  Worker third = StartWorker("c/0");
  Worker fourth = StartWorker("d/0");
  Session late = Must(third.Join("s"));
  Session leaving = Must(fourth.Join("s"));
  auto waiting = TwoWait();
  leaving.Leave();
  for (auto& each : waiting) EXPECT_THAT(each.get(), Fails(kUnavailable, "/job:d/"));
  EXPECT_THAT(late.Barrier("b"), Fails(kUnavailable, "/job:d/"));
  waiting.clear();
  for (Session* session : {&s0_, &s1_, &s2_, &late}) waiting.push_back(Meet(*session));
  for (auto& each : waiting) EXPECT_OK(each.get());
}

TEST_F(InASession, AbortEndsABarrierWithoutTheMaster) {
  Worker absent = StartWorker("c/0");
  const Session its = Must(absent.Join("s"));
  auto waiting = TwoWait();
  master_.Stop();
  for (Session* session : {&s0_, &s1_}) session->Abort(absl::InternalError("out of cheese"));
  for (auto& each : waiting) EXPECT_THAT(each.get(), Fails(kInternal, "out of cheese"));
}

TEST_F(InASession, WhoCancelsIsNoLongerAtTheBarrier) {
  const std::stop_source cancel;
  auto cancelled = Meet(s0_, {.cancel = cancel.get_token()});
  const auto missing = [&] { return s1_.Barrier("b", {.timeout = absl::ZeroDuration()}); };
  ASSERT_TRUE(
      Eventually([&] { return !testing::Value(missing(), Fails(kDeadlineExceeded, kA0)); }));
  cancel.request_stop();
  EXPECT_THAT(cancelled.get(), Fails(kCancelled));
  EXPECT_THAT(missing(), Fails(kDeadlineExceeded, kA0));
}

TEST_F(InASession, WatchTellsOfEachChangeInOrderAndThenOfTheEnd) {
  MemberWatch watch = s0_.Watch();
  EXPECT_THAT(watch.Next({absl::Milliseconds(10)}), Fails(kDeadlineExceeded, "\"s\""));
  b0_.Stop();
  Worker replacement = StartWorker("b/0");
  Session its = Must(replacement.Join("s"));
  EXPECT_THAT(Must(watch.Next()), FieldsAre(kLeft, kB0, HasSubstr("stopped")));
  EXPECT_THAT(Must(watch.Next()), FieldsAre(kJoined, kB0, ""));
  ExpectTransfer(s0_, kB0, its, kLarge);
  s1_.Abort(absl::InternalError("out of cheese"));
  EXPECT_THAT(Must(watch.Next()), FieldsAre(kLeft, kA1, HasSubstr("out of cheese")));
  ASSERT_OK(client_.CloseSession("s"));
  EXPECT_THAT(watch.Next(), Fails(kAborted, "closed"));
}

TEST_F(Coordination, ClusterDefinitionRenamesWorkersForOneSession) {
  const std::string by_host = "localhost" + a1_.address().substr(a1_.address().find(':'));
  EXPECT_THAT(
      Must(client_.CreateSession("s", {.cluster = {{"ps/0", "b/0"}, {"ps/1", by_host}}})).members,
      ElementsAre(kPs0, kPs1));
  EXPECT_THAT(Must(client_.ListDevices("s")), ElementsAre(HasSubstr(kPs0), HasSubstr(kPs1)));
  Session ps0 = Must(b0_.Join("s"));
  Session ps1 = Must(a1_.Join("s"));
  EXPECT_EQ(ps0.worker_name(), kPs0);
  ASSERT_OK(ps0.Send("y", TensorGroup(), {.to = "ps/1"}).Wait());
  EXPECT_EQ(Must(ps1.Recv("y", {.source = kAny}).Wait()).source, kPs0);
  EXPECT_EQ(Must(b0_.Join("other")).worker_name(), kB0);

  // Its replacement has another port, and an outsider cannot take the name.
  a1_.Stop();
  Worker replacement = StartWorker("a/1");
  ps1 = Must(replacement.Join("s"));
  EXPECT_EQ(ps1.worker_name(), kPs1);
  ExpectTransfer(ps1, "ps/0", ps0, kLarge);
  EXPECT_THAT(StartWorker("ps/0").Join("s"), Fails(kAlreadyExists, kPs0, kB0));
}

TEST_F(Coordination, BadClusterDefinitions) {
  const auto create = [&](const std::map<std::string, std::string>& cluster) {
    return client_.CreateSession("s", {.cluster = cluster});
  };
  EXPECT_THAT(create({{"ps/0", a0_.address()}, {"ps/1", a0_.address()}}),
              Fails(kInvalidArgument, a0_.address(), kPs0, kPs1));
  EXPECT_THAT(create({{"ps/0", a0_.address()}, {"ps/1", "a/0"}}), Fails(kInvalidArgument, kA0));
  EXPECT_THAT(create({{"ps/0", "a/0"}, {kPs0, "a/1"}}), Fails(kInvalidArgument, "twice"));
  EXPECT_THAT(create({{"ps/0", "nowhere"}}), Fails(kInvalidArgument, "nowhere"));
  EXPECT_THAT(create({{"ps", "a/0"}}), Fails(kInvalidArgument, "cluster definition"));
}

TEST_F(Coordination, ClusterDefinitionWaitsForALateWorkerAndNamesOneThatNeverStarts) {
  auto late = std::async(std::launch::async, [&] {
    return a0_.Join("late", {.create = {.cluster = {{"ps/0", "a/0"}, {"ps/1", "c/0"}}}});
  });
  EXPECT_THAT(client_.CreateSession("never", {.cluster = {{"ps/0", "a/0"}, {"ps/1", "d/0"}}},
                                    {absl::Seconds(1)}),
              Fails(kDeadlineExceeded, kPs1, "/job:d/"));
  const Worker starter = StartWorker("c/0");
  EXPECT_THAT(Must(late.get()).Members(), ElementsAre(kPs0, kPs1));
  EXPECT_EQ(Must(client_.Describe()).sessions.size(), 1);
}

TEST_F(Coordination, ResetClosesSessionsAndClearsContainersOnTheMatchingWorkers) {
  std::vector<std::shared_ptr<WorkerRuntime>> workers;
  const auto resources = [&](int i) {
    return Must(workers[i]->devices().Find(DeviceId()))->resources;
  };
  for (int i = 0; i < 2; ++i) {
    workers.push_back(
        Must(WorkerRuntime::Start({.name = absl::StrCat("r/", i), .master = master_.address()})));
    for (const char* container : {"", "one", "two"}) {
      ASSERT_OK(resources(i)->Add(container, "n", std::make_shared<Resource>()));
    }
  }
  const auto containers = [&](int i) {
    std::vector<std::string> left = {"", "one", "two"};
    std::erase_if(left,
                  [&](const auto& name) { return !resources(i)->Find<Resource>(name, "n").ok(); });
    return left;
  };
  Session with = Must(a0_.Join("with", {.create = {.filters = {"r/0"}}}));
  Session without = Must(a0_.Join("without"));

  EXPECT_THAT(client_.Reset({.filters = {"/bar:3"}}), Fails(kInvalidArgument, "bar:3"));
  EXPECT_THAT(client_.Reset({.filters = {"z/0"}}), Fails(kNotFound, "z/0"));
  ASSERT_OK(client_.Reset({{"one"}, {"r/0"}}));
  EXPECT_THAT(containers(0), ElementsAre("", "two"));
  EXPECT_THAT(containers(1), ElementsAre("", "one", "two"));
  EXPECT_THAT(with.Recv("x", {.source = kAny}).Wait(), Fails(kAborted, "reset"));
  ExpectTransfer(without, kA0, without, 9);

  ASSERT_OK(client_.Reset());
  EXPECT_THAT(containers(1), ElementsAre("one", "two"));
  EXPECT_THAT(Must(client_.Describe()).sessions, testing::IsEmpty());
}

using Limits = LocalCluster;

TEST_F(Limits, OfAMessage) {
  Worker worker = StartWorker("a/0", {.allocation_limit = 1000});
  Session session = Must(worker.Join("s"));
  const auto send = [&](const std::string& name, const auto& tensors) {
    return session.Send(name, tensors, {.to = "a/0"}).Wait();
  };
  const uint8_t byte = 7;
  const TensorView scalar(&byte, {});
  EXPECT_OK(send(std::string(4096, 'n'), scalar));
  EXPECT_THAT(send(std::string(4097, 'n'), scalar), Fails(kInvalidArgument, "4 KiB"));
  EXPECT_THAT(send("x", TensorGroup{{std::string(4097, 'n'), scalar}}),
              Fails(kInvalidArgument, "tensor's name", "4 KiB"));
  EXPECT_THAT(session.PathTo(std::string(5000, '/')), Fails(kInvalidArgument, "4 KiB"));
  EXPECT_OK(send("deep", TensorView(&byte, Dims(64, 1))));
  EXPECT_THAT(send("x", TensorView(&byte, Dims(65, 1))), Fails(kInvalidArgument, "64"));
  EXPECT_THAT(send("x", TensorGroup(1'000'001, {"", scalar})),
              Fails(kInvalidArgument, "1000001 tensors"));
  EXPECT_THAT(send("x", TensorView(&byte, {(int64_t{4} << 40) + 1}, {0})),
              Fails(kInvalidArgument, "the message takes", "4 TiB"));

  Data out(1001);
  ASSERT_OK(send("x", TensorView(&byte, {1001}, {0})));
  EXPECT_THAT(session.Recv("x", {.source = kAny}).Wait(),
              Fails(kResourceExhausted, "allocation_limit"));
  EXPECT_OK(session.Recv("x", View(out), {.source = kAny}).Wait());
  EXPECT_EQ(out, Data(1001, byte));
  const Future<void> vast =
      session.Send("x", TensorView(&byte, {int64_t{4} << 40}, {0}), {.to = "a/0"});
  EXPECT_THAT(session.Recv("x", {.source = kAny}).Wait(), Fails(kResourceExhausted, "4 TiB"));
}

TEST_F(Limits, OfTheMaster) {
  RestartMaster({.max_sessions = 2});
  Worker worker = StartWorker("a/0");
  Client client = Connect();
  ASSERT_OK(client.CreateSession("one"));
  const Session two = Must(worker.Join("two"));
  EXPECT_THAT(client.CreateSession("three"), Fails(kResourceExhausted, "--max-sessions"));
  EXPECT_THAT(worker.Join("three"), Fails(kResourceExhausted, "2 sessions"));
  EXPECT_OK(worker.Join("one"));
  EXPECT_THAT(client.Reset({.containers = {std::string(17 << 20, 'c')}}),
              Fails(kInvalidArgument, "16 MiB"));
  EXPECT_THAT(client.Reset({.filters = std::vector<std::string>(4097)}),
              Fails(kInvalidArgument, "4097 filters"));
  ASSERT_OK(client.CloseSession("one"));
  EXPECT_OK(worker.Join("three"));
}

}  // namespace
}  // namespace tensorferry
