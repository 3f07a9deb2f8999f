// Running steps: variables, concurrency, partial runs and failures.

#include <memory>
#include <set>

#include "tests/cluster/graph_cluster.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;

TEST_F(Graphs, FeedsAndDestinationsAreChecked) {
  Session& a = Add("a/0");
  Add("b/0");
  graph_.Identity(graph_.Placeholder(DType::kInt64, Dims{-1}, {"x"}), {"y", "b/0"});
  ASSERT_OK(a.Extend(graph_));
  Callable copy = Must(a.MakeCallable({{"x"}, {"y", "x"}}));
  Ints out(4, -1);
  const TensorView odd(&out[1], {2}, {2});
  const TensorView even(out.data(), {2}, {2});
  EXPECT_THAT(Must(copy.Run({View(one_two_)}, {.out = {odd, even}}).Wait()), testing::IsEmpty());
  EXPECT_THAT(out, ElementsAre(1, 1, 2, 2));

  const float real = 1;
  EXPECT_THAT(copy.Run({TensorView(&real, {1})}).Wait(),
              Fails(kInvalidArgument, "\"x\"", "float32[1] where the graph has int64[-1]"));
  EXPECT_THAT(copy.Run({TensorView(out.data(), {2, 2})}).Wait(), Fails(kInvalidArgument, "[2,2]"));
  EXPECT_THAT(copy.Run({}).Wait(), Fails(kInvalidArgument, "1 feeds"));
  EXPECT_THAT(copy.Run({odd}, {.out = {even}}).Wait(), Fails(kInvalidArgument, "2 fetches"));
  const Ints three(3);
  const absl::Status misfit = copy.Run({View(three)}, {.out = {odd, even}}).Wait().status();
  EXPECT_THAT(misfit, Fails(kInvalidArgument, "int64[3]", "int64[2]"));
  EXPECT_THAT(std::string(misfit.message()), testing::Not(testing::HasSubstr("still")));

  const Future<Fetches> started = copy.Run({View(one_two_)});
  copy.Release();
  EXPECT_THAT(FirstOf(started.Wait()), ElementsAre(1, 2));
  EXPECT_THAT(copy.Run({odd}).Wait(), Fails(kFailedPrecondition, "released"));
}

TEST_F(Graphs, VariableIsReadAtTheStartUnlessItWaitsAndUpdatesAreAtomic) {
  Session& a = Add("a/0");
  Session& b = Add("b/0");
  const Ints ones(100'000, 1);
  const std::string v = graph_.Variable(DType::kInt64, {std::ssize(ones)}, {"v", "b/0"});
  graph_.Assign(v, graph_.Constant(View(ones)), {"set"});
  graph_.AssignAdd(v, graph_.Constant(TensorView(ones.data(), {})), {"bump"});
  graph_.Identity(v, {"on_a", "a/0", {"bump"}});
  ASSERT_OK(a.Extend(graph_));
  EXPECT_THAT(a.Run({}, {"bump"}), Fails(kFailedPrecondition, "\"bump\"", "no value yet"));
  ASSERT_OK(a.Run({}, {}, {"set"}));
  const Fetches both = Must(a.Run({}, {"on_a", "bump"}));
  EXPECT_EQ(IntsOf(both[0]), ones);
  EXPECT_EQ(IntsOf(both[1]), Ints(ones.size(), 2));

  const Callable from_a = Must(a.MakeCallable({.targets = {"bump"}}));
  const Callable from_b = Must(b.MakeCallable({.targets = {"bump"}}));
  std::vector<Future<Fetches>> steps;
  steps.reserve(100);
  for (int i = 0; i < 100; ++i) steps.push_back((i % 2 == 0 ? from_a : from_b).Run());
  for (const Future<Fetches>& step : steps) ASSERT_OK(step.Wait());
  EXPECT_EQ(FirstOf(b.Run({}, {"v"})), Ints(ones.size(), 102));
}

TEST_F(Graphs, StepsInFlightAssignInOrder) {
  Session& a = Add("a/0");
  Add("b/0");
  const std::string x = graph_.Placeholder(DType::kInt64);
  graph_.Assign(graph_.Variable(DType::kInt64, {1}, {"v", "b/0"}),
                graph_.Slice(x, 0, 0, 1, {.device = "b/0"}), {"set"});
  ASSERT_OK(a.Extend(graph_));
  const Callable set = Must(a.MakeCallable({{x}, {}, {"set"}}));
  const Ints slow(1'000'000, -1);
  const Future<Fetches> first = set.Run({View(slow)});
  ASSERT_OK(set.Run({View(one_two_)}).Wait());
  ASSERT_OK(first.Wait());
  EXPECT_THAT(FirstOf(a.Run({}, {"v"})), ElementsAre(1));
}

TEST_F(Graphs, SharedSessionsKeepVariablesIsolatedOnesDoNotAndResetClearsThem) {
  Worker worker = StartWorker("a/0");
  const auto in_session = [&](bool isolated, const char* fetch, int64_t size = 2) {
    Session session = Must(worker.Join("s", {.create = {.isolated = isolated}}));
    Graph graph;
    graph.Assign(graph.Variable(DType::kInt64, {size}, {"v"}, "box"),
                 graph.Constant(View(one_two_)), {"set"});
    EXPECT_OK(session.Extend(graph));
    absl::StatusOr<Fetches> fetched = session.Run({}, {fetch});
    EXPECT_OK(session.Close());
    return fetched;
  };
  ASSERT_OK(in_session(true, "set"));
  EXPECT_THAT(in_session(false, "v"), Fails(kFailedPrecondition));
  ASSERT_OK(in_session(false, "set"));
  EXPECT_THAT(in_session(true, "v"), Fails(kFailedPrecondition));
  EXPECT_THAT(in_session(false, "v", 3), Fails(kInvalidArgument, "has made it int64[2]"));
  ASSERT_OK(Connect().Reset());
  EXPECT_THAT(FirstOf(in_session(false, "v")), ElementsAre(1, 2));
  ASSERT_OK(Connect().Reset({.containers = {"box"}}));
  EXPECT_THAT(in_session(false, "v"), Fails(kFailedPrecondition));
}

TEST_F(Graphs, LargeConstantOutlivesTheWorkerThatBroughtIt) {
  Session& a = Add("a/0");
  Session& author = Add("author/0");
  Add("b/0");
  const Data value = Pattern(20 << 20, 1);  // More than a request to the master may be.
  graph_.Constant(View(value), {"c", "b/0", {graph_.Placeholder(DType::kInt64, {}, {"x"})}});
  graph_.Constant(View(value), {"d", "b/0", {graph_.Identity("x")}});
  ASSERT_OK(author.Extend(graph_));
  Remove("author/0");
  EXPECT_TRUE(BytesOf(Must(a.Run({{"x", View(one_two_)}}, {"c"}))[0]) == value);
  Add("b/0");
  EXPECT_THAT(a.MakeCallable({{"x"}, {"c"}}), Fails(kUnavailable, "\"c\"", "has left"));
}

TEST_F(Graphs, ReadyNodesRunAtOnceAndWaitsCrossWorkers) {
  Session& a =
      Add("a/0", {{"last", {}, {}, [this](OpContext&) { return ++calls_, absl::OkStatus(); }}});
  Add("b/0", {gate_.op()});
  const std::string x = graph_.Constant(View(one_two_));
  graph_.Node("last", {}, {}, {"last", "", {graph_.Node("gate", {x}), graph_.Node("gate", {x})}});
  ASSERT_OK(a.Extend(graph_));
  const Future<Fetches> step = Must(a.MakeCallable({.targets = {"last"}})).Run();
  gate_.AwaitEntries(2);
  EXPECT_EQ(calls_, 0);
  gate_.open = true;
  EXPECT_OK(step.Wait());
  EXPECT_EQ(calls_, 1);
}

TEST_F(Graphs, PipelineFillsUpToItsLimitAndEachOpSeesStepsInOrder) {
  Session& a = Add("a/0");
  Add("b/0", {Relay("count", [this](OpContext& context) {
        EXPECT_EQ(IntsOf(context.inputs()[0])[0], calls_++);
        return absl::OkStatus();
      })});
  Add("c/0", {gate_.op()});
  const std::string x = graph_.Placeholder(DType::kInt64);
  const std::string y = graph_.Node("gate", {graph_.Node("count", {x})});
  ASSERT_OK(a.Extend(graph_));
  const Callable pipeline = Must(a.MakeCallable({{x}, {y}}, {.max_in_flight = 5}));
  std::list<Ints> feeds;
  std::list<Future<Fetches>> steps;
  for (int64_t i = 0; i < 40; ++i) {
    // Small ones would overtake large ones.
    steps.push_back(pipeline.Run({View(feeds.emplace_back(i % 2 == 0 ? 200'000 : 1, i))}));
  }
  ASSERT_TRUE(Eventually([&] { return calls_ == 5; }));
  EXPECT_THAT(pipeline.Run({View(one_two_)}, {.timeout = absl::Milliseconds(50)}).Wait(),
              Fails(kDeadlineExceeded, "steps before it"));
  EXPECT_EQ(calls_, 5);
  gate_.open = true;
  for (; !steps.empty(); steps.pop_front(), feeds.pop_front()) {
    EXPECT_EQ(FirstOf(steps.front().Wait()), feeds.front());
  }
}

TEST_F(Graphs, OpMayWriteAnInputThatItOwns) {
  Session& a = Add("a/0", {{"spoil", {"int64"}, {}, [](OpContext& context) {
                              *Must(context.OwnInput(0)).data<int64_t>() = -1;
                              return absl::OkStatus();
                            }}});
  const std::string x = graph_.Constant(View(one_two_));
  const std::string sum = graph_.Add(x, x);
  const std::vector<std::string> spoilers = {graph_.Node("spoil", {graph_.Identity(x)}),
                                             graph_.Node("spoil", {sum})};
  const std::string y = graph_.Add(x, sum, {.after = spoilers});
  ASSERT_OK(a.Extend(graph_));
  EXPECT_THAT(FirstOf(a.Run({}, {y})), ElementsAre(3, 6));
}

TEST_F(Graphs, PartialRunIsFedAndFetchedBitByBit) {
  Session& a = Add("a/0");
  Add("b/0", {gate_.op()});
  const std::string x = graph_.Placeholder(DType::kInt64, {}, {"x"});
  graph_.Add(graph_.Add(x, x, {"twice", "b/0"}), graph_.Placeholder(DType::kInt64, {}, {"y"}),
             {"sum"});
  graph_.Node("gate", {x}, {}, {"held"});
  ASSERT_OK(a.Extend(graph_));
  PartialRun run = Must(a.BeginPartialRun({{"x", "y"}, {"twice", "sum"}}));
  EXPECT_THAT(run.Run({{"x", View(one_two_)}}, {"sum"}), Fails(kInvalidArgument, "the feed \"y\""));
  EXPECT_THAT(run.Run({}, {"held"}), Fails(kInvalidArgument, "was not named"));
  const Fetches twice = Must(run.Run({{"x:0", View(one_two_)}}, {"twice"}));
  EXPECT_THAT(run.Run({{"x", View(one_two_)}}, {}), Fails(kInvalidArgument, "already"));
  ASSERT_OK(run.Run({{"y", twice[0].view()}}, {}));
  EXPECT_THAT(FirstOf(run.Run({}, {"sum"})), ElementsAre(4, 8));
  EXPECT_THAT(run.Run({}, {}), Fails(kFailedPrecondition, "is over"));

  run = Must(a.BeginPartialRun({{"x"}, {"held"}}));
  ASSERT_OK(run.Run({{"x", View(one_two_)}}, {}));
  gate_.AwaitEntries(1);
  run = Must(a.BeginPartialRun({{"x"}, {"held"}}));
  EXPECT_TRUE(Eventually([&] { return gate_.cancelled == 1; }));
  EXPECT_THAT(run.Run({{"x", View(one_two_)}}, {"held"}, {.timeout = absl::Milliseconds(20)}),
              Fails(kDeadlineExceeded, "/job:b"));
  EXPECT_THAT(run.Run({}, {}), Fails(kDeadlineExceeded));
}

TEST_F(Graphs, FailingOpAbortsTheStepEverywhereWithItsErrorAndFreesItsTensors) {
  const auto blocks = std::make_shared<std::set<void*>>();
  Session& a = Add("a/0");
  Add("b/0", {Relay("flaky", [this, blocks](OpContext& context) {
        blocks->insert(context.inputs()[0].data());
        return gate_.open ? absl::OkStatus() : absl::DataLossError("a bad batch");
      })});
  Add("c/0", {gate_.op()});
  const std::string x = graph_.Placeholder(DType::kInt64);
  const std::string y = graph_.Add(graph_.Node("flaky", {x}, {}, {"f"}), graph_.Node("gate", {x}));
  const std::string z = graph_.Add(y, x, {.device = "b/0"});
  ASSERT_OK(a.Extend(graph_));
  const Ints ones(100'000, 1);
  for (int i = 0; i < 50; ++i) {
    ASSERT_THAT(a.Run({{x, View(ones)}}, {z}),
                Fails(kDataLoss, "/job:b", "the node \"f\" (flaky) failed: a bad batch"));
  }
  EXPECT_TRUE(Eventually([&] { return gate_.cancelled == gate_.entered; }));
  EXPECT_LT(blocks->size(), 10) << "the memory of aborted steps should be used again";
  gate_.open = true;
  EXPECT_EQ(FirstOf(a.Run({{x, View(ones)}}, {z})), Ints(ones.size(), 3));
}

TEST_F(Graphs, OpsOwnErrorIsTheCauseWhateverItSays) {
  Session& a = Add("a/0");
  Add("b/0",
      {Relay("mimic", [](OpContext&) { return absl::AbortedError("the step failed elsewhere"); })});
  Add("c/0");
  const std::string x = graph_.Node("mimic", {graph_.Constant(View(one_two_))}, {}, {"m"});
  graph_.Identity(x, {"y", "c/0"});
  ASSERT_OK(a.Extend(graph_));
  EXPECT_THAT(a.Run({}, {"y"}), Fails(kAborted, "/job:b",
                                      "the node \"m\" (mimic) failed: the step failed elsewhere"));
}

TEST_F(Graphs, BlockedCallbackDoesNotDelayCancellingAnOp) {
  Session& a = Add("a/0", {gate_.op()});
  const std::string y = graph_.Node("gate", {graph_.Constant(View(one_two_))});
  ASSERT_OK(a.Extend(graph_));
  const Callable callable = Must(a.MakeCallable({.fetches = {y}}));
  const Future<Fetches> first = callable.Run();
  gate_.AwaitEntries(1);
  std::atomic<bool> unblocked = false;
  first.OnDone([&] { unblocked = Eventually([&] { return gate_.cancelled == 2; }); });
  first.Cancel();
  const Future<Fetches> second = callable.Run();
  gate_.AwaitEntries(2);
  second.Cancel();
  EXPECT_TRUE(Eventually([&] { return unblocked.load(); }));
}

TEST_F(Graphs, OpsThatBreakTheirSignatureFailTheStep) {
  const auto gives_real = [](OpContext& context) {
    const float real = 1;
    return context.CopyOutput(0, TensorView(&real, {}), nullptr);
  };
  Session& a =
      Add("a/0",
          {{"lies", {}, {"int64"}, gives_real},
           {"vague", {}, {"any"}, gives_real},
           {"lazy", {}, {"any"}, [](OpContext&) { return absl::OkStatus(); }},
           {"picky", {"int64"}, {}, [](OpContext&) { return absl::OkStatus(); }},
           {"throws", {}, {}, [](OpContext&) -> absl::Status { throw std::runtime_error("up"); }}});
  for (const char* op : {"lies", "vague", "lazy", "throws"}) graph_.Node(op, {}, {}, {op});
  graph_.Node("picky", {"vague"}, {}, {"picky"});
  graph_.Add("vague", graph_.Constant(View(one_two_)), {"sum"});
  ASSERT_OK(a.Extend(graph_));
  EXPECT_THAT(a.Run({}, {"lies"}),
              Fails(kInvalidArgument, "float32 where its signature says int64"));
  EXPECT_THAT(a.Run({}, {"lazy"}), Fails(kInvalidArgument, "did not set its output 0"));
  EXPECT_THAT(a.Run({}, {}, {"picky"}), Fails(kInvalidArgument, "input 0 is float32"));
  EXPECT_THAT(a.Run({}, {"sum"}), Fails(kInvalidArgument, "cannot add float32[] and int64[2]"));
  EXPECT_THAT(a.Run({}, {}, {"throws"}), Fails(kUnknown, "it threw: up"));
}

TEST_F(Graphs, TimeoutCancelAndCloseEndOnlyTheirStepEvenIfItsOpIsStuck) {
  Session& a = Add("a/0");
  Session& b = Add("b/0", {Relay("stuck", [this](OpContext& context) {
                     ++calls_;
                     const bool sticks = context.inputs()[0].shape()[0] == 1;
                     EXPECT_TRUE(Eventually([&] { return !sticks || gate_.open; }));
                     return absl::OkStatus();
                   })});
  const std::string x = graph_.Placeholder(DType::kInt64);
  const std::string y = graph_.Node("stuck", {x});
  ASSERT_OK(a.Extend(graph_));
  const Callable callable = Must(a.MakeCallable({{x}, {y}}));
  const Ints one = {1};
  const Future<Fetches> cancelled = callable.Run({View(one)});
  const Future<Fetches> behind = callable.Run({View(one_two_)});
  ASSERT_TRUE(Eventually([&] { return calls_ == 1; }));
  cancelled.Cancel();
  EXPECT_THAT(cancelled.Wait(), Fails(kCancelled));
  EXPECT_THAT(FirstOf(behind.Wait()), ElementsAre(1, 2));

  EXPECT_THAT(callable.Run({View(one)}, {.timeout = absl::Milliseconds(50)}).Wait(),
              Fails(kDeadlineExceeded, "has not finished on /job:b/replica:0/task:0"));
  EXPECT_OK(callable.Run({View(one_two_)}).Wait());

  const Future<Fetches> closed = callable.Run({View(one)});
  ASSERT_OK(b.Close());
  EXPECT_THAT(closed.Wait(), Fails(kAborted, "closed"));
  gate_.open = true;
  Remove("b/0");
}

TEST_F(Graphs, DrainingWorkerFinishesItsStepsAndRefusesNewOnes) {
  Session& a = Add("a/0");
  Worker b = StartWorker("b/0", {.shutdown = {.drain_timeout = kLongWait}, .ops = {gate_.op()}});
  const Session held = Must(b.Join("s"));
  const std::string x = graph_.Constant(View(one_two_), {.device = "b/0"});
  const std::string y = graph_.Node("gate", {x});
  ASSERT_OK(a.Extend(graph_));
  const Future<Fetches> step = Must(a.MakeCallable({.fetches = {y}})).Run();
  gate_.AwaitEntries(1);
  b.Shutdown();
  ASSERT_TRUE(Eventually([&] { return !a.Run({}, {x}).ok(); }));
  EXPECT_THAT(a.Run({}, {x}), Fails(kUnavailable, "is shutting down"));
  gate_.open = true;
  EXPECT_THAT(FirstOf(step.Wait()), ElementsAre(1, 2));
  EXPECT_TRUE(b.AwaitStop(kLongWait));
}

TEST_F(Graphs, MasterCountsStepsAndKeepsTheLastThousandLatencies) {
  RestartMaster({.heartbeat_interval = absl::Milliseconds(50), .heartbeat_misses = 200});
  Session& a = Add("a/0");
  Session& b = Add("b/0");
  graph_.Constant(View(one_two_), {"x"});
  graph_.Variable(DType::kBool, {}, {"unset"});
  ASSERT_OK(a.Extend(graph_));
  Client client = Connect();
  for (int i = 0; i < 1200; ++i) ASSERT_OK(a.Run({}, {"x"}));
  EXPECT_TRUE(Eventually([&] { return Must(client.Describe()).sessions.at(0).steps == 1200; }));
  ASSERT_FALSE(b.Run({}, {"unset"}).ok());
  b.Leave();
  const SessionInfo session = Must(client.Describe()).sessions.at(0);
  EXPECT_EQ(session.steps, 1201);
  EXPECT_EQ(session.failed_steps, 1);
  EXPECT_THAT(session.step_latencies, testing::SizeIs(1000));
  EXPECT_THAT(session.step_latencies, testing::Each(testing::Gt(absl::ZeroDuration())));
}

}  // namespace
}  // namespace tensorferry
