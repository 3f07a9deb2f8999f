#include <future>

#include "tests/cluster/local_cluster.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;
using Sessions = ThreeWorkers;

TEST_F(Sessions, CreateTakesTheWorkersThatMatch) {
  EXPECT_THAT(Must(client_.CreateSession("all")).members, ElementsAre(kA0, kA1, kB0));
  EXPECT_THAT(
      Must(client_.CreateSession("some", {.filters = {"/job:a/task:1", "b/0/cpu"}})).members,
      ElementsAre(kA1, kB0));
  EXPECT_THAT(client_.CreateSession("all"), Fails(kAlreadyExists));
  EXPECT_THAT(client_.CreateSession("none", {.filters = {"/gpu:*"}}), Fails(kNotFound, "/gpu:*"));
  EXPECT_THAT(client_.CreateSession("bad", {.filters = {"/bar:3"}}),
              Fails(kInvalidArgument, "bar:3"));
  EXPECT_THAT(client_.CreateSession("\xff"), Fails(kInvalidArgument, "UTF-8"));
}

TEST_F(Sessions, CreatorsOwnWorkerAlwaysBelongs) {
  Session creator = Must(b0_.Join("s", {.create = {.filters = {"/job:a"}}}));
  EXPECT_THAT(creator.Members(), ElementsAre(kA0, kA1, kB0));
  EXPECT_THAT(creator.Members("a"), ElementsAre(kA0, kA1));
  // A member that was put in holds messages for the program that joins later.
  const float value = 3;
  ASSERT_OK(creator.Send("x", TensorView(&value, {}), {.to = kA1}).Wait());
  EXPECT_EQ(*Must(Must(a1_.Join("s")).Recv("x", {.source = kB0}).Wait()).tensor.data<float>(), 3);
}

TEST_F(Sessions, ExtendOnlyAtTheCurrentVersion) {
  const uint64_t version = Must(client_.CreateSession("s", {.filters = {"/job:a"}})).version;
  EXPECT_THAT(client_.ExtendSession("s", version, {"/bar:3"}), Fails(kInvalidArgument));
  EXPECT_THAT(client_.ExtendSession("s", version, {"/job:c"}), Fails(kNotFound));
  const SessionInfo extended = Must(client_.ExtendSession("s", version, {"/job:b"}));
  EXPECT_EQ(extended.version, version + 1);
  EXPECT_THAT(extended.members, ElementsAre(kA0, kA1, kB0));
  EXPECT_THAT(client_.ExtendSession("s", version, {"/job:b"}), Fails(kAborted, "version"));
}

TEST_F(Sessions, OneOfAHundredExtendsAtOnceWins) {
  const uint64_t version = Must(client_.CreateSession("s", {.filters = {"/job:a"}})).version;
  std::vector<std::future<absl::StatusCode>> calls(100);
  for (auto& call : calls) {
    call = std::async(std::launch::async, [&] {
      return client_.ExtendSession("s", version, {"/job:b"}).status().code();
    });
  }
  std::map<absl::StatusCode, int> counts;
  for (auto& call : calls) ++counts[call.get()];
  EXPECT_THAT(counts, ElementsAre(testing::Pair(kOk, 1), testing::Pair(kAborted, 99)));
}

TEST_F(Sessions, UnknownSession) {
  EXPECT_THAT(client_.ExtendSession("s", 1, {}), Fails(kAborted, "may have restarted"));
  EXPECT_THAT(client_.CloseSession("s"), Fails(kAborted, "may have restarted"));
  EXPECT_THAT(client_.ListDevices("s"), Fails(kInvalidArgument, "\"s\""));
}

TEST_F(Sessions, ListDevices) {
  ASSERT_OK(client_.CreateSession("s", {.filters = {"/job:b"}}));
  EXPECT_THAT(Must(client_.ListDevices("s")), ElementsAre("/job:b/replica:0/task:0/device:CPU:0"));
  EXPECT_EQ(Must(client_.ListDevices()).size(), 3);
}

TEST_F(Sessions, ClosedNameCanBeUsedAgainAndOldHoldsDoNotTouchIt) {
  Session old = Must(a0_.Join("s"));
  const Future<Message> waiting = old.Recv("x", {.source = kAny});
  ASSERT_OK(client_.CloseSession("s"));
  EXPECT_THAT(waiting.Wait(), Fails(kAborted, "closed"));
  const Session fresh = Must(a0_.Join("s"));
  EXPECT_THAT(old.Close(), Fails(kAborted));
  old.Leave();
  EXPECT_THAT(fresh.Members(), ElementsAre(kA0));
}

TEST_F(Sessions, OnlyWhatNobodyHoldsIsCollected) {
  const SessionOptions brief{.lease = absl::Seconds(1)};
  const Session joined = Must(a0_.Join("joined", {.create = brief}));
  ASSERT_OK(client_.CreateSession("held", brief));
  for (int lease = 0; lease < 2; ++lease) {
    ASSERT_OK(Connect().CreateSession("abandoned", brief));
    ASSERT_TRUE(
        Eventually([&] { return Must(client_.Describe()).workers[1].sessions.size() == 1; }));
  }
  EXPECT_THAT(Must(client_.Describe()).sessions,
              ElementsAre(testing::Field(&SessionInfo::name, "held"),
                          testing::Field(&SessionInfo::name, "joined")));
}

TEST_F(Sessions, JoinWaitsForOthersAndItsTimeoutAffectsOnlyTheCaller) {
  auto patient = std::async(std::launch::async, [&] {
    return a0_.Join("s", {.wait_for = {{"a", 2}}});
  });
  EXPECT_THAT(b0_.Join("s", {.wait_for = {{"a", 2}}, .timeout = absl::Seconds(1)}),
              Fails(kDeadlineExceeded, "of 2 workers of the job a", kA1));
  // Even a worker that is gone again at once has joined.
  ASSERT_TRUE(
      Eventually([&] { return Must(client_.Describe()).sessions.at(0).members.size() == 1; }));
  ASSERT_OK(a1_.Join("s"));
  EXPECT_OK(patient.get());
}

TEST_F(Sessions, JoinCanBeCancelled) {
  const std::stop_source cancel;
  const auto join = [](Worker* worker, const std::stop_token& token) {
    return worker->Join("s", {.wait_for = {{"nobody", 1}}, .cancel = token}).status();
  };
  auto cancelled = std::async(std::launch::async, join, &a0_, cancel.get_token());
  auto stopped = std::async(std::launch::async, join, &a1_, std::stop_token());
  ASSERT_TRUE(Eventually(
      [&] { return client_.ListDevices("s").value_or(std::vector<std::string>()).size() == 2; }));
  cancel.request_stop();
  a1_.Stop();
  EXPECT_THAT(cancelled.get(), Fails(kCancelled));
  EXPECT_THAT(stopped.get(), Fails(kCancelled));
  EXPECT_TRUE(Eventually([&] { return Must(client_.ListDevices("s")).empty(); }));
}

TEST_F(Sessions, WorkerLeavesWithItsLastHoldAndCanComeBack) {
  Session other = Must(b0_.Join("s"));
  Session first = Must(a0_.Join("s"));
  Session second = Must(a0_.Join("s"));
  first.Leave();
  first.Leave();
  EXPECT_THAT(first.Recv("x", {.source = kAny}).Wait(), Fails(kCancelled));
  ExpectTransfer(other, kA0, second, 9);
  second.Leave();
  ASSERT_TRUE(Eventually([&] { return other.Members("a").empty(); }));
  Session again = Must(a0_.Join("s"));
  ASSERT_TRUE(Eventually([&] { return !other.Members("a").empty(); }));
  ExpectTransfer(other, kA0, again, kLarge);
}

TEST_F(Sessions, EndOfAStreamOutlivesItsSendersReturn) {
  Session consumer = Must(a0_.Join("s"));
  for (const char* epoch : {"first", "second"}) {
    Session producer = Must(b0_.Join("s"));
    ASSERT_OK(producer.Send("x", TensorGroup(), {.to = kA0, .meta = epoch}).Wait());
    ASSERT_OK(producer.End("x", {.to = kA0}).Wait());
  }
  for (const char* epoch : {"first", "second"}) {
    EXPECT_EQ(Must(consumer.Recv("x", {.source = kB0}).Wait()).meta, epoch);
    EXPECT_TRUE(IsEndOfStream(consumer.Recv("x", {.source = kB0}).Wait().status()));
  }
}

TEST_F(Sessions, CallbackOfAClosedSessionMayJoinAgain) {
  Session session = Must(a0_.Join("s"));
  const Future<Message> waiting = session.Recv("x", {.source = kAny});
  std::promise<absl::Status> joined;
  waiting.OnDone([&] { joined.set_value(a0_.Join("s").status()); });
  ASSERT_OK(client_.CloseSession("s"));
  EXPECT_OK(joined.get_future().get());
}

TEST_F(Sessions, WhoLeftBeforeOneCameIsWaitedFor) {
  ASSERT_OK(b0_.Join("s"));
  Session session = Must(a0_.Join("s"));
  const Future<Message> waiting = session.Recv("x", {.source = kB0});
  EXPECT_OK(Must(b0_.Join("s")).Send("x", TensorGroup(), {.to = kA0}).Wait());
  EXPECT_OK(waiting.Wait());
}

TEST_F(Sessions, BadArgumentsAreNamed) {
  Session session = Must(a0_.Join("s"));
  const Session peer = Must(b0_.Join("s"));
  Data data(4);
  const auto send = [&](const SendOptions& options) {
    return session.Send("x", View(data), options).Wait();
  };
  const auto receive = [&](const RecvOptions& options) {
    return session.Recv("x", options).Wait();
  };
  EXPECT_THAT(send({}), Fails(kInvalidArgument, "does not name one worker", "not delivered"));
  EXPECT_THAT(send({.to = "b/*"}), Fails(kInvalidArgument, "no task"));
  EXPECT_THAT(send({.to = "/job:b/replica:*/task:0"}), Fails(kInvalidArgument, "wildcards"));
  EXPECT_THAT(send({.to = kAny}), Fails(kInvalidArgument, "only a receive"));
  EXPECT_THAT(send({.to = "b/0/cuda:0"}), Fails(kNotFound, "GPU:0", "it has /device:CPU:0"));
  EXPECT_THAT(send({.to = kB0, .meta = std::string(70'000, 'm')}),
              Fails(kInvalidArgument, "64 KiB"));
  EXPECT_THAT(session.Send("x", {{"p", View(data)}, {"p", View(data)}}, {.to = kB0}).Wait(),
              Fails(kInvalidArgument, "two tensors named \"p\""));
  EXPECT_THAT(receive({.source = "b/0/cpu:1"}), Fails(kNotFound, "it has /device:CPU:0"));
  EXPECT_THAT(receive({.source = kB0, .device = "cuda"}), Fails(kNotFound, "it has /device:CPU:0"));
  EXPECT_THAT(receive({.source = kB0, .device = "b/0/cpu:0"}),
              Fails(kInvalidArgument, "not a device of this worker"));
  TensorView on_gpu = View(data);
  on_gpu.device = {DeviceType::kGpu, 0};
  EXPECT_THAT(session.Send("x", on_gpu, {.to = kB0}).Wait(), Fails(kNotFound, "GPU:0"));
}

TEST_F(Sessions, BothEndsOnOneWorkerUseNoNetwork) {
  Session session = Must(a0_.Join("s"));
  for (size_t size : {size_t{0}, size_t{9}, kLarge}) ExpectTransfer(session, kA0, session, size);
  EXPECT_EQ(Must(session.PathTo(kA0)).transport, Transport::kLocal);
}

}  // namespace
}  // namespace tensorferry
