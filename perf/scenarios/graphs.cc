// Graph steps beside a plain send and a gRPC call, and the cost of a large graph.

#include <cstring>
#include <numeric>

#include "control/client/master_client.h"
#include "perf/scenarios/scenarios.h"

namespace tensorferry::scenarios {
namespace {

constexpr int64_t kMovedWords = (64 << 20) / sizeof(int64_t);
constexpr int kMovesInRound = 8;
constexpr int kSmallCalls = 2000;
constexpr int kNodes = 10'000;

// This process, and a child with the master, so that both baselines cross between processes too.
struct ProcessPair {
  explicit ProcessPair(const std::string& transport)
      : child(StartChild("serve-graph", transport)),
        master(ReadReply(*child)),
        driver("driver/0", master, transport) {
    Check(driver.session.PathTo("stage/0").status());
  }

  const std::unique_ptr<ChildProcess> child;
  const std::string master;
  Member driver;
};

void Expect(const Tensor& tensor, int64_t value) { CheckBytes(*tensor.data<int64_t>() == value); }

template <typename Call>
double MedianMicroseconds(Call call) {
  std::vector<double> samples;
  for (int64_t i = 0; i < kSmallCalls; ++i) {
    const Instant start = Now();
    call(i);
    samples.push_back(1e6 * SecondsSince(start));
  }
  return Median(samples);
}

}  // namespace

void ServeGraph(const std::string& transport) {
  const Master master = StartMaster();
  Member stage("stage/0", master.address(), transport);
  SendLine(STDIN_FILENO, master.address());
  const StampedBuffer buffer = Checked(StampedBuffer::Allocate(kMovedWords * sizeof(int64_t)));
  const TensorView out(static_cast<int64_t*>(buffer.view().data), {kMovedWords});
  while (ReceiveLine(STDIN_FILENO)) {
    for (int i = 0; i < kMovesInRound; ++i) {
      Check(stage.session.Recv("plain", out, {.source = "driver/0"}).Wait().status());
    }
  }
}

ResultRow MeasureGraphMove(const std::string& transport) {
  ProcessPair pair(transport);
  Session& session = pair.driver.session;
  Graph graph;
  const std::string fed = graph.Placeholder(DType::kInt64, Dims{kMovedWords});
  const std::string variable = graph.Variable(DType::kInt64, {kMovedWords}, {.device = "stage/0"});
  const std::string kept = graph.Assign(variable, fed);
  const std::string last =
      graph.Slice(graph.Identity(fed, {.device = "stage/0"}), 0, -1, kMovedWords);
  Check(session.Extend(graph).status());
  const Callable move = Checked(session.MakeCallable({{fed}, {last}}));

  const StampedBuffer buffer = Checked(StampedBuffer::Allocate(kMovedWords * sizeof(int64_t)));
  auto* words = static_cast<int64_t*>(buffer.view().data);
  std::iota(words, words + kMovedWords, 0);
  const TensorView source(words, {kMovedWords});
  std::vector<Round> seconds;
  for (int round = 0; round < 3 * kRounds; ++round) {
    Instant start = Now();
    for (int i = 0; i < kMovesInRound; ++i) {
      ++words[kMovedWords - 1];
      Expect(Checked(move.Run({source}).Wait())[0], words[kMovedWords - 1]);
    }
    const double ours = SecondsSince(start);
    SendLine(pair.child->socket(), "receive");
    start = Now();
    for (int i = 0; i < kMovesInRound; ++i) {
      Check(session.Send("plain", source, {.to = "stage/0"}).Wait());
    }
    seconds.emplace_back(ours, SecondsSince(start));
  }
  const Tensor echo = Checked(session.Run({{fed, source}}, {kept}))[0];
  CheckBytes(std::memcmp(echo.data(), words, source.byte_size()) == 0);
  return BandwidthFigures(kMovesInRound * source.byte_size(), seconds);
}

ResultRow MeasureTrivialStep(const std::string& transport) {
  ProcessPair pair(transport);
  Session& session = pair.driver.session;
  Graph graph;
  const int64_t one = 1;
  const std::string fed = graph.Placeholder(DType::kInt64, Dims{});
  std::string sum = fed;
  for (const char* worker : {"driver/0", "stage/0"}) {
    sum = graph.Add(sum, graph.Constant(TensorView(&one, {})), {.device = worker});
  }
  Check(session.Extend(graph).status());
  const Callable step = Checked(session.MakeCallable({{fed}, {sum}}));
  MasterClient master(Checked(MasterClient::ParseAddress(pair.master)),
                      Checked(Trust::Load({}, Trust::Role::kCallsOnly)));

  std::vector<Round> rounds;
  for (int round = 0; round < kRounds; ++round) {
    const double ours = MedianMicroseconds(
        [&](int64_t i) { Expect(Checked(step.Run({TensorView(&i, {})}).Wait())[0], i + 2); });
    // An empty request with an empty answer.
    rounds.emplace_back(ours, MedianMicroseconds([&](int64_t) {
                          Check(master.Call(v1::RenewSessionsRequest(), {}).status());
                        }));
  }
  const auto [ours, grpc] = MedianRound(rounds);
  return {{"step_us", ours}, {"grpc_us", grpc}};
}

ResultRow MeasureLargeGraph() {
  ProcessPair pair("auto");
  Session& session = pair.driver.session;
  Graph graph;
  const int64_t one = 1;
  const std::string first = graph.Constant(TensorView(&one, {}));
  // Every edge of the chain crosses between the workers.
  std::string sum = first;
  for (int i = 1; i < kNodes; ++i) {
    sum = graph.Add(sum, first, {.device = i % 2 == 0 ? "driver/0" : "stage/0"});
  }
  const Instant start = Now();
  Check(session.Extend(graph).status());
  const Callable step = Checked(session.MakeCallable({.fetches = {sum}}));
  const double seconds = SecondsSince(start);
  Expect(Checked(step.Run().Wait())[0], kNodes);
  return {{"seconds", seconds}, {"step_seconds", SecondsSince(start) - seconds}};
}

}  // namespace tensorferry::scenarios
