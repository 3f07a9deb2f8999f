// A benchmark's schedule, statistics and outliers, without running it.

#include "perf/bench/driver/schedule.h"
#include "perf/bench/report/formats.h"
#include "perf/bench/report/outliers.h"
#include "tests/support/matchers.h"

namespace tensorferry::bench {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

std::vector<Agent> Hosts(int count) {
  std::vector<Agent> agents;
  for (int i = 0; i < count; ++i) {
    const std::string host = absl::StrCat("host", i);
    agents.push_back({absl::StrCat("/job:w/replica:0/task:", i), {host, host, "", 0, {}}});
  }
  return agents;
}

std::vector<Row> AllPairs(int count, const std::function<double(int, int)>& rate) {
  std::vector<Row> rows;
  for (const Trial& trial : TrialsOf({.pattern = Pattern::kAllPairs}, {.bytes = 8}, Hosts(count))) {
    Row& row = rows.emplace_back(Row{trial.flows[0]});
    row.result.messages_per_s = {rate(row.flow.source, row.flow.destination)};
    row.result.transport = "rdma";
  }
  return rows;
}

TEST(Latencies, QuantilesAreWithinHalfAPercentAtAnyScale) {
  for (const int64_t unit : {1, 1000, 1'000'000'007}) {
    Latencies latencies;
    for (int64_t i = 1; i <= 1000; ++i) latencies.Add(Nanos(i * unit));
    for (const double share : {0.001, 0.5, 0.99, 0.999, 1.0}) {
      const double micros = share * static_cast<double>(unit);
      EXPECT_NEAR(latencies.QuantileMicros(share), micros, micros * 0.005) << unit << " " << share;
    }
  }
}

TEST(Schedule, AllPairsCoversEachLinkOnceAndNoMachineWorksTwiceInARound) {
  std::vector<Agent> agents = Hosts(16);
  agents[1].host_info.machine = agents[0].host_info.machine;
  std::set<std::pair<int, int>> links;
  const auto rounds = IntoRounds(TrialsOf({.pattern = Pattern::kAllPairs}, {}, agents), agents);
  for (const std::vector<Trial>& round : rounds) {
    std::set<std::string> busy;
    for (const Trial& trial : round) {
      const Flow& flow = trial.flows.at(0);
      EXPECT_TRUE(links.emplace(flow.source, flow.destination).second);
      for (const std::string& machine : std::set{agents[flow.source].host_info.machine,
                                                 agents[flow.destination].host_info.machine}) {
        EXPECT_TRUE(busy.insert(machine).second);
      }
    }
  }
  EXPECT_EQ(links.size(), 16 * 15);
  EXPECT_LT(rounds.size(), 80);
}

std::vector<std::string> NicPairs(const std::vector<Nic>& ours, const std::vector<Nic>& theirs) {
  std::vector<Agent> agents = Hosts(2);
  agents[0].host_info.nics = ours;
  agents[1].host_info.nics = theirs;
  std::vector<std::string> pairs;
  for (const Trial& trial : TrialsOf({.nics = {"all"}}, {}, agents))
    pairs.push_back(trial.nics.at(0).name + " " +
                    (trial.error.ok() ? trial.nics.at(1).name : "none"));
  return pairs;
}

TEST(Schedule, NicsPairByNameOrPlaceAndAMissingOneShows) {
  const Nic ethernet{"eth0", "10.0.0.1"};
  EXPECT_THAT(NicPairs({{"a:1"}, {"b:1"}, ethernet}, {{"b:1"}}),
              ElementsAre("a:1 none", "b:1 b:1"));
  EXPECT_THAT(NicPairs({{"docker0", "172.17.0.1"}, ethernet},
                       {{"docker0", "172.17.0.1"}, {"ens3", "10.0.0.2"}}),
              ElementsAre("eth0 ens3"));
}

TEST(Findings, OneSlowHostIsFoundEvenWhereMostLinksAreItsOwn) {
  for (const int count : {3, 4, 9}) {
    std::vector<Row> rows =
        AllPairs(count, [](int a, int b) { return a == 1 || b == 1 ? 10 : 95 + a; });
    MarkOutliers(rows, 0.8);
    for (const Row& row : rows)
      EXPECT_EQ(row.slow, row.flow.source == 1 || row.flow.destination == 1);
    EXPECT_EQ(DescribeOutliers(rows, Hosts(count))[0],
              "send 8 B: every link from and to w/1 on host1 is slow");
  }
}

TEST(Findings, ALinkIsComparedOnlyWithItsLike) {
  std::vector<Row> rows = AllPairs(4, [](int a, int b) { return a / 2 == b / 2 ? 500 : 100; });
  for (Row& row : rows) {
    row.same_host = row.flow.source / 2 == row.flow.destination / 2;
    if (row.same_host) row.result.transport = "shm";
  }
  Row& odd = *std::ranges::find(rows, false, &Row::same_host);
  odd.result.transport = "tcp";
  odd.result.fallback_reason = "a port is down";
  MarkOutliers(rows, 0.8);
  EXPECT_THAT(DescribeOutliers(rows, Hosts(4)),
              ElementsAre("send 8 B: w/1 -> w/2 is on a fallback, tcp: a port is down"));
}

TEST(Totals, CountEachSecondOnce) {
  std::vector<Row> rows(3, {{.bytes = 1 << 30}});
  for (int i = 0; i < 3; ++i) {
    rows[i].result.seconds = {i + 1.0};
    rows[i].result.messages_per_s = {1 / (i + 1.0)};
  }
  EXPECT_DOUBLE_EQ(TotalOf(rows).value().gib_per_s, 1);
}

TEST(Formats, TextFromOthersStaysText) {
  Report report{{.pattern = Pattern::kAllPairs}, Hosts(3), AllPairs(3, [](int, int) { return 1; })};
  report.agents[0].host_info.host = "<script>";
  report.rows[0].error = "=1+\"<img src=x>\",2";
  report.rows[1].source_nic = "\"><b>";
  EXPECT_THAT(ToHtml(report), AllOf(Not(HasSubstr("<script")), Not(HasSubstr("<img")),
                                    Not(HasSubstr("\"><b>")), HasSubstr("&lt;img src=x&gt;")));
  EXPECT_THAT(ToCsv(report), HasSubstr(",\"'=1+\"\"<img src=x>\"\",2\"\n"));
}

}  // namespace
}  // namespace tensorferry::bench
