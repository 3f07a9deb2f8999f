// What the master makes of graphs: refusals, placement, cutting and storing.

#include <filesystem>

#include "absl/strings/str_split.h"

#include "tests/cluster/graph_cluster.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kX[] =
    R"(node { name: "x" op: "placeholder" attr { name: "dtype" text: "int64" } })";

size_t Count(const std::string& text, const char* word) {
  return std::vector<std::string>(absl::StrSplit(text, word)).size() - 1;
}

Op Tell(int64_t number) {
  return {"where", {"any..."}, {"int64"}, [number](OpContext& context) {
            return context.CopyOutput(0, TensorView(&number, {1}), nullptr);
          }};
}

TEST_F(Graphs, BadGraphsAreRefusedNamingTheNodeAndChangeNothing) {
  Session& a = Add("a/0", {gate_.op()});
  Add("b/0");
  ASSERT_OK(a.Extend(Must(Graph::FromText(kX))));
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"(op: "frobnicate")", R"(has the op "frobnicate")"},
      {R"(op: "identity" input: "y")", R"(input "y" names no node)"},
      {R"(op: "identity" input: "x:1")", "has no output 1"},
      {R"(op: "identity" input: "x:first")", "is not like NAME"},
      {R"(op: "identity")", "has 0 inputs, but identity(T) takes 1"},
      {R"(op: "identity" input: "x" } node { name: "bad" op: "identity" input: "x")", "two nodes"},
      {R"(op: "identity" input: "z" } node { name: "z" op: "identity" input: ["x", "^bad"])",
       R"(on a cycle: "bad", "z")"},
      {R"(op: "add" input: ["x", "f"] } node { name: "f" op: "constant"
          value { dtype: "float32" reals: 1 })",
       "input 1 is float32 where add(T, T) needs int64"},
      {R"(op: "identity" input: "x" device: "c/0")", R"(matches "c/0")"},
      {R"(op: "identity" input: "x" device: "a/0/gpu:7")", "no device of the session matches"},
      {R"(op: "identity" input: "x" device: "/task:x")", "a number"},
      {R"(op: "gate" input: "x" device: "b/0")", "which runs on /job:a/replica:0/task:0"},
      {R"(op: "assign" input: ["x", "x"])", "is not a variable"},
      {R"(op: "assign" input: ["v", "x"] device: "b/0" } node { name: "v" op: "variable"
          device: "a/0" attr { name: "dtype" text: "int64" } attr { name: "shape" integers {} })",
       "must run where its variable"},
      {R"(op: "slice" input: "x" attr { name: "begin" integer: 1 })", R"(no attr "begin")"},
      {R"(op: "slice" input: "x" attr { name: "dim" text: "1" })", "must be an integer"},
      {R"(op: "cast" input: "x" attr { name: "dtype" text: "complex64" })", "not on complex64"},
      {R"(op: "placeholder")", R"(needs the attr "dtype")"},
      {R"(op: "constant" value { dtype: "int8" integers: 300 })", "int8 cannot hold 300"},
      {R"(op: "constant" value { dtype: "int8" shape: 3 integers: 1 })", "but has 1 numbers"}};
  for (const auto& [fields, cause] : cases) {
    const Graph graph = Must(Graph::FromText(
        R"(node { name: "good" op: "identity" input: "x" } node { name: "bad" )" + fields + "}"));
    EXPECT_THAT(a.Extend(graph), Fails(kInvalidArgument, R"(the node "bad")", cause)) << fields;
  }
  EXPECT_THAT(a.Extend(Must(Graph::FromText(kX))), Fails(kInvalidArgument, "\"x\"", "already"));
  graph_.Identity("x", {.name = "\xff"});
  EXPECT_THAT(a.Extend(graph_), Fails(kInvalidArgument, "not UTF-8"));
  EXPECT_EQ(Must(Connect().Describe()).sessions.at(0).nodes, 1);
}

TEST_F(Graphs, ClientsCreateAndExtendByVersionAndWorkersRun) {
  Worker a = StartWorker("a/0");
  const Worker b = StartWorker("b/0");
  Client client = Connect();
  Graph bad;
  bad.Identity("nothing");
  EXPECT_THAT(client.CreateSessionWithGraph("s", bad), Fails(kInvalidArgument, "names no node"));
  const SessionInfo made =
      Must(client.CreateSessionWithGraph("s", Must(Graph::FromText(kX)), {.filters = {"a/0"}}));
  EXPECT_EQ(made.nodes, 1);

  graph_.Add("x", "x", {.name = "twice", .device = "b/0"});
  EXPECT_THAT(client.ExtendSessionWithGraph("s", made.version + 1, graph_, {"b/0"}),
              Fails(kAborted, "is at version"));
  const SessionInfo extended =
      Must(client.ExtendSessionWithGraph("s", made.version, graph_, {"b/0"}));
  EXPECT_EQ(extended.version, made.version + 1);
  EXPECT_EQ(extended.nodes, 2);
  // The second worker has never joined by itself.
  EXPECT_THAT(FirstOf(Must(a.Join("s")).Run({{"x", View(one_two_)}}, {"twice"})),
              ElementsAre(2, 4));

  Graph large;
  const Ints values(512);
  large.Constant(View(values), {.name = "c"});
  EXPECT_THAT(client.CreateSessionWithGraph("t", large), Fails(kInvalidArgument, "\"c\"", "4 KiB"));
}

TEST_F(Graphs, NodesGoWhereTheirNameTheirOpAndTheirInputSay) {
  Session& driver = Add("a/0");
  Add("w/0", {Tell(0)});
  Add("w/1", {Tell(1)});
  Add("z/2", {Tell(2)});
  const std::string on_z = graph_.Node("where", {}, {}, {.device = "/task:2"});
  const std::vector<std::string> nodes = {
      graph_.Node("where", {}), graph_.Node("where", {}, {}, {.device = "w/1/cpu"}), on_z,
      graph_.Node("where", {on_z}), graph_.Node("where", {on_z}, {}, {.device = "/job:w"})};
  const std::string all = graph_.Concat(nodes, 0);
  ASSERT_OK(driver.Extend(graph_));
  EXPECT_THAT(FirstOf(driver.Run({}, {all})), ElementsAre(0, 1, 2, 2, 0));

  const std::vector<OpInfo> ops = Must(Connect().ListOps("s"));
  ASSERT_EQ(ops.size(), 14);
  EXPECT_EQ(ops.front().name, "add");
  EXPECT_THAT(ops.front().inputs, ElementsAre("T", "T"));
  EXPECT_THAT(ops.back().outputs, ElementsAre("int64"));
  EXPECT_EQ(ops.back().workers.size(), 3);
}

TEST_F(Graphs, NodesOfAWorkerThatLeftMoveUnlessTheyHaveState) {
  Session& driver = Add("a/0");
  Add("w/0", {Tell(0)});
  Add("w/1", {Tell(1)});
  const std::string where = graph_.Node("where", {});
  graph_.Assign(graph_.Variable(DType::kInt64, {1}, {"v", "/job:w"}), where, {.name = "set"});
  ASSERT_OK(driver.Extend(graph_));
  const Callable bound = Must(driver.MakeCallable({.fetches = {where}}));
  EXPECT_THAT(FirstOf(driver.Run({}, {where}, {"set"})), ElementsAre(0));

  Remove("w/0");
  ASSERT_TRUE(Eventually([&] { return driver.Members().size() == 2; }));
  EXPECT_THAT(bound.Run().Wait(), Fails(kUnavailable, "/job:w/replica:0/task:0"));
  EXPECT_THAT(FirstOf(driver.Run({}, {where})), ElementsAre(1));
  EXPECT_THAT(driver.Run({}, {"v"}), Fails(kUnavailable, "\"v\"", "cannot move"));

  Add("w/0", {Tell(7)});
  ASSERT_TRUE(Eventually([&] { return driver.Members().size() == 3; }));
  EXPECT_THAT(bound.Run().Wait(), Fails(kAborted, "make another"));
  EXPECT_THAT(driver.Run({}, {"v"}), Fails(kFailedPrecondition, "no value yet"));
  EXPECT_THAT(FirstOf(driver.Run({}, {where}, {"set"})), ElementsAre(7));
}

TEST_F(Graphs, StepIsPrunedAndHasOneTransferForEachTensorAndDestination) {
  Session& a = Add("a/0");
  Add("b/0");
  const std::string x = graph_.Constant(View(one_two_), {"x\"<&", "a/0"});
  const std::string twice = graph_.Add(x, x, {.device = "b/0"});
  const std::string thrice = graph_.Add(twice, x, {.device = "b/0"});
  graph_.Identity(graph_.Placeholder(DType::kBool, {}, {.name = "unfed"}), {.name = "unused"});
  ASSERT_OK(a.Extend(graph_));
  const Callable callable = Must(a.MakeCallable({.fetches = {thrice}}));
  EXPECT_THAT(FirstOf(callable.Run().Wait()), ElementsAre(3, 6));
  const std::string cut = callable.ToDot();
  EXPECT_EQ(Count(cut, "subgraph"), 2);
  EXPECT_EQ(Count(cut, "\"receive\""), 1);
  EXPECT_EQ(Count(cut, "\"send\""), 2);
  EXPECT_EQ(Count(cut, "unused"), 0);
  EXPECT_THAT(graph_.ToDot(), testing::AllOf(HasSubstr("unused"), HasSubstr(R"(x\"<&amp;)")));

  // Any tensor can be fed, which cuts off what made it.
  EXPECT_THAT(FirstOf(a.Run({{twice, View(one_two_)}}, {thrice})), ElementsAre(2, 4));
  EXPECT_THAT(a.Run({}, {"unused"}), Fails(kInvalidArgument, "\"unfed\"", "must be fed"));
  EXPECT_THAT(a.Run({}, {"absent"}), Fails(kNotFound, "\"absent\""));
  EXPECT_THAT(a.Run({}, {}), Fails(kInvalidArgument, "a fetch or a target"));
}

TEST_F(Graphs, TextAndBytesGiveTheSameGraphBack) {
  Session& a = Add("a/0");
  graph_.Slice(graph_.Constant(View(one_two_)), 0, -1, 2, {.name = "größte"});
  const Graph from_bytes = Must(Graph::FromBytes(graph_.ToBytes()));
  ASSERT_OK(a.Extend(Must(Graph::FromText("\xEF\xBB\xBF# Notes\r\n" + from_bytes.ToText()))));
  EXPECT_THAT(FirstOf(a.Run({}, {"größte:0"})), ElementsAre(2));
  EXPECT_THAT(Graph::FromText("node {\n nmae: 1 }"), Fails(kInvalidArgument, "line 2", "nmae"));
  EXPECT_THAT(Graph::FromBytes(graph_.ToText()), Fails(kInvalidArgument, "binary form"));
  EXPECT_THAT(Graph::FromText(R"(node { name: "c" op: "constant" value { held { id: 1 } } })"),
              Fails(kInvalidArgument, "\"c\"", "only workers set `held`"));
}

TEST_F(Graphs, GraphAndVariablesSurviveARestartOfTheMaster) {
  const std::string folder = absl::StrCat(testing::TempDir(), "graph-state-", getpid());
  RestartMaster({.state_dir = folder});
  Session& a = Add("a/0");
  Add("b/0", {Tell(5)});
  graph_.Variable(DType::kInt64, {1}, {"v", "b/0"});
  ASSERT_OK(a.Extend(graph_));
  Graph more;
  more.Assign("v", more.Node("where", {}), {.name = "set"});
  more.AssignAdd("v", "v", {.name = "double"});
  ASSERT_OK(a.Extend(more));
  ASSERT_OK(a.Run({}, {}, {"set"}));

  master_.Stop();
  EXPECT_OK(a.Run({}, {}, {"set"})) << "a step that is registered needs no master";
  RestartMaster({.state_dir = folder});
  EXPECT_THAT(FirstOf(a.Run({}, {"double"})), ElementsAre(10));
  EXPECT_THAT(FirstOf(a.Run({}, {"set"})), ElementsAre(5));

  master_.Stop();
  const Master unfound = Must(Master::Start({.listen = "127.0.0.1:0", .state_dir = folder}));
  EXPECT_EQ(Must(Must(Client::Connect({unfound.address()})).ListOps("s")).back().name, "where");
  std::filesystem::remove_all(folder);
}

TEST_F(Graphs, WorkerRefusesOpsThatMakeNoSense) {
  const auto with = [&](const Op& op) { return TryWorker("a/0", {.ops = {Tell(0), op}}); };
  const auto kernel = Tell(0).kernel;
  EXPECT_THAT(with(Tell(1)), Fails(kInvalidArgument, "\"where\"", "twice"));
  EXPECT_THAT(with({"add", {}, {}, kernel}), Fails(kInvalidArgument, "built-in"));
  EXPECT_THAT(with({"f", {"float"}, {}, kernel}), Fails(kInvalidArgument, "\"float\""));
  EXPECT_THAT(with({"f", {"T...", "T"}, {}, kernel}), Fails(kInvalidArgument, "\"T...\""));
  EXPECT_THAT(with({"f"}), Fails(kInvalidArgument, "no kernel"));
  EXPECT_THAT(TryWorker("a/0", {.plugins = {"./absent.so"}}), Fails(kInvalidArgument, "absent.so"));
  EXPECT_THAT(TryWorker("a/0", {.plugins = {"libm.so.6"}}), Fails(kInvalidArgument, "not define"));
}

}  // namespace
}  // namespace tensorferry
