// Runs `bench` and ib_read_bw between the hosts, and gathers the evidence for each row.

#include <iostream>
#include <set>

#include "absl/strings/str_split.h"

#include "base/status.h"
#include "perf/common/checked.h"
#include "tests/fabric/line_rate/table.h"
#include "tests/fabric/program/commands.h"
#include "tests/fabric/program/ib_read_bw.h"
#include "tests/fabric/program/survey.h"

namespace tensorferry::fabric {
namespace {

// The rows of `bench --json`, from the first host to the second. Without `cards`, it chooses.
std::vector<Json> RunRanks(const std::optional<CardPair>& cards, std::optional<int> gpu,
                           const BenchSettings& settings) {
  std::vector<std::string> flags = {"bench",
                                    "--json",
                                    "--timeout=60",
                                    "--op=read,send",
                                    "--sizes=" + settings.sizes,
                                    "--seconds=" + settings.seconds,
                                    absl::StrCat("--window=", kWindow),
                                    absl::StrCat("--master=", getenv(kHostsVariable))};
  if (gpu) flags.push_back(absl::StrCat("--device=cuda:", *gpu));
  if (cards) {
    const auto& [first, second] = *cards;
    flags.push_back("--nic=" + first.name + (first.name == second.name ? "" : "," + second.name));
  }
  std::vector<std::unique_ptr<TestProcess>> ranks;
  for (const int rank : {0, 1}) {
    const std::string port = cards ? (*cards)[rank].name : "";
    ranks.push_back(StartOnHost(rank, {"tensorferry",
                                       flags,
                                       {{"RANK", absl::StrCat(rank)}, {"WORLD_SIZE", "2"}},
                                       port.substr(0, port.find(':'))}));
  }
  // The script's limit comes first.
  const TestProcess::Ending ending = ranks[0]->Finish(absl::Hours(24));
  const Json report = Json::parse(ending.output, nullptr, /*allow_exceptions=*/false);
  ranks[1]->Finish(absl::Seconds(10));
  if (!report.contains("results")) Check(absl::UnknownError("bench " + ending.Describe()));
  std::vector<Json> rows = report.at("results");
  // It takes the second host's name for one more card, which the first lacks.
  if (cards) std::erase_if(rows, [&](Json& row) { return row["source_nic"] != (*cards)[0].name; });
  return rows;
}

// Leaves in each card's `errors` how far they rose.
TwoHosts Since(const TwoHosts& before, TwoHosts after) {
  for (const int i : {0, 1}) {
    for (const CardFacts& old : before[i].cards) {
      const auto card = std::ranges::find(after[i].cards, old.name, &CardFacts::name);
      if (card == after[i].cards.end()) continue;
      for (const auto& [name, count] : old.errors) card->errors[name] -= count;
      std::erase_if(card->errors, [](const auto& counter) { return counter.second <= 0; });
    }
  }
  return after;
}

Measurement FromRow(const Json& row, const TwoHosts& hosts, std::optional<int> gpu) {
  Measurement m{.hosts = hosts, .gpu = gpu, .op = row.at("op"), .bytes = row.at("bytes")};
  std::set<std::string> ports = {row.at("source_nic"), row.at("destination_nic")};
  if (row.at("error").is_null()) {
    m.transport = row.at("transport");
    m.gpu_path = row.at("gpu_path");
    m.fallback_reason = row.at("fallback_reason");
    m.gigabits = row.at("gib_per_s").get<double>() * 0x1p30 * 8 / 1e9;
    m.spread = row.at("spread");
    const std::string used = row.at("interface");
    ports = absl::StrSplit(used, absl::ByAnyChar(", "));
  } else {
    m.error = row.at("error");
  }
  for (HostFacts& host : m.hosts) host.cards.clear();
  for (const CardPair& pair : PairCards(hosts)) {
    if (!ports.contains(pair[0].name) && !ports.contains(pair[1].name)) continue;
    for (const int i : {0, 1}) m.hosts[i].cards.push_back(pair[i]);
  }
  return m;
}

// Sets each row beside the largest of its kind, and its like in host memory.
void Relate(std::vector<Measurement>& rows) {
  for (Measurement& row : rows) {
    uint64_t largest = row.bytes;
    for (const Measurement& other : rows) {
      if (other.op != row.op) continue;
      if (other.gpu == row.gpu && other.bytes > largest) {
        largest = other.bytes;
        row.at_largest_size = other.gigabits;
      }
      if (row.gpu && !other.gpu && other.bytes == row.bytes) row.in_host_memory = other.gigabits;
    }
  }
}

}  // namespace

bool MeasureCard(const std::string& card, const BenchSettings& settings) {
  const TwoHosts hosts = SurveyHosts();
  std::optional<CardPair> cards;
  for (const CardPair& pair : PairCards(hosts)) {
    if (pair[0].name == card) cards = pair;
  }
  if (!cards && card != "auto") Check(Invalid(card, " is no longer usable on both hosts"));
  std::vector<std::optional<int>> memories = {std::nullopt};
  if (!hosts[0].gpus.empty() && !hosts[1].gpus.empty())
    memories.emplace_back(cards ? NearestGpu(*cards) : 0);

  std::vector<Measurement> rows;
  std::set<std::string> notes;
  for (const std::optional<int> gpu : memories) {
    const TwoHosts before = SurveyHosts();
    const std::vector<Json> results = RunRanks(cards, gpu, settings);
    const TwoHosts after = Since(before, SurveyHosts());
    std::map<uint64_t, absl::StatusOr<double>> baselines;
    for (const Json& result : results) {
      Measurement& row = rows.emplace_back(FromRow(result, after, gpu));
      if (!cards) continue;
      const auto [baseline, is_new] = baselines.try_emplace(row.bytes);
      if (is_new)
        baseline->second = RunIbReadBw(hosts, *cards, gpu, row.bytes, std::stod(settings.seconds));
      row.ib_read_bw = baseline->second.value_or(0);
      if (baseline->second.ok()) continue;
      notes.insert(absl::StrCat("- No figure from ib_read_bw for ", gpu ? "GPU" : "host",
                                " memory: ", baseline->second.status().message(), ".\n"));
    }
  }
  Relate(rows);
  const bool has_two_names = cards && (*cards)[1].name != card;
  std::cout << FormatRows(has_two_names ? card + " to " + (*cards)[1].name : card, rows);
  for (const std::string& note : notes) std::cout << note;
  return std::ranges::all_of(rows, [](const Measurement& row) { return row.transport == "rdma"; });
}

}  // namespace tensorferry::fabric
