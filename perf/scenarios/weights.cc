// Weight sync: trainers that hold rows, and readers that want all of a tensor or its columns.

#include <list>

#include "perf/scenarios/scenarios.h"

namespace tensorferry::scenarios {
namespace {

constexpr int64_t kRows = 512;
constexpr int64_t kColumns = 524;  // A thousand of these take 1 GiB.
constexpr int kTensors = 1000;
constexpr int kTensorsInFanOut = 250;
constexpr int kRollouts = 8;

uint64_t BytesOf(int tensors) { return tensors * kRows * kColumns * sizeof(int32_t); }

// Some parts of every tensor, one after another in memory.
class Weights {
 public:
  struct Part {
    Dims offset;
    Dims shape;
  };

  Weights(int tensors, const std::vector<Part>& parts)
      : memory_(Checked(StampedBuffer::Allocate(BytesOf(tensors)))) {
    auto* next = static_cast<int32_t*>(memory_.view().data);
    for (int i = 0; i < tensors; ++i) {
      for (const Part& part : parts) {
        shards_.emplace_back(absl::StrCat("layers.", i, ".weight"),
                             Shard(TensorView(next, part.shape), part.offset, {kRows, kColumns}));
        tensor_numbers_.push_back(i);
        next += part.shape[0] * part.shape[1];
      }
    }
  }

  const ShardGroup& shards() const { return shards_; }
  TensorView contiguous() const { return memory_.view(); }

  void Fill(int version) const {
    ForEach(version, [](int32_t& element, int32_t value) { element = value; });
  }
  void Verify(int version) const {
    ForEach(version, [](int32_t element, int32_t value) { CheckBytes(element == value); });
  }

 private:
  template <typename Visit>
  void ForEach(int version, Visit visit) const {
    for (size_t i = 0; i < shards_.size(); ++i) {
      const Shard& shard = shards_[i].second;
      auto* next = static_cast<int32_t*>(shard.tensor.data);
      for (int64_t row = 0; row < shard.tensor.shape[0]; ++row) {
        const int64_t first = (tensor_numbers_[i] * kRows + shard.offset[0] + row) * kColumns +
                              shard.offset[1] + version;
        for (int64_t column = 0; column < shard.tensor.shape[1]; ++column) {
          visit(*next++, static_cast<int32_t>(first + column));
        }
      }
    }
  }

  StampedBuffer memory_;
  ShardGroup shards_;
  std::vector<int> tensor_numbers_;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const Weights::Part kWhole = {{0, 0}, {kRows, kColumns}};

ProcessGroup StartTrainers(const Master& master, const std::string& transport, int count,
                           int tensors) {
  ProcessGroup trainers;
  for (int task = 0; task < count; ++task)
    trainers.push_back(
        StartChild("serve-trainer", master.address(), transport, task, count, tensors));
  return trainers;
}

}  // namespace

void ServeTrainer(const std::string& master, const std::string& transport, int task, int trainers,
                  int tensors) {
  const Weights weights(tensors, {{{task * kRows / trainers, 0}, {kRows / trainers, kColumns}}});
  const PeakMemoryGrowth growth;
  Member trainer(absl::StrCat("trainer/", task), master, transport);
  std::optional<Publication> publication;
  int version = 0;
  ServeCommands([&](const std::string& command) {
    uint64_t answer = 0;
    if (command == "publish") {
      publication.reset();
      weights.Fill(++version);
      publication = Checked(trainer.session.Publish(
          "policy", weights.shards(), {.version = version, .publishers = trainers, .copy = false}));
    } else if (command == "send") {
      Check(trainer.session.Send("contiguous", weights.contiguous(), {.to = "reader/0"}).Wait());
    } else if (command == "sent") {
      publication.value().Retire();
      answer = publication.value().bytes_sent() >> 10;
    } else {
      answer = static_cast<uint64_t>(growth.mib()) + 1;
    }
    return answer;
  });
}

ResultRow MeasureSync(const std::string& transport, bool reshards) {
  const Master master = StartMaster();
  const ProcessGroup trainers = StartTrainers(master, transport, reshards ? 2 : 1, kTensors);
  constexpr int64_t kHalf = kColumns / 2;
  const Weights weights(
      kTensors,
      reshards ? std::vector<Weights::Part>{{{0, 0}, {kRows, kHalf}}, {{0, kHalf}, {kRows, kHalf}}}
               : std::vector{kWhole});
  const PeakMemoryGrowth growth;
  Member reader("reader/0", master.address(), transport);
  std::vector<Round> seconds;
  for (int version = 1; version <= kRounds; ++version) {
    AskAll(trainers, "publish");
    const Instant start = Now();
    Check(reader.session.Fetch("policy", weights.shards(), {.version = version, .delta = false})
              .Wait()
              .status());
    const double syncing = SecondsSince(start);
    weights.Verify(version);
    seconds.emplace_back(syncing,
                         SecondsToReceive(reader.session, *trainers[0], weights.contiguous()));
  }
  int max_mib = static_cast<int>(growth.mib()) + 1;
  for (const auto& trainer : trainers) {
    SendLine(trainer->socket(), "growth");
    max_mib = std::max(max_mib, std::stoi(ReadReply(*trainer)));
  }
  ResultRow figures = BandwidthFigures(BytesOf(kTensors), seconds);
  figures["extra_mib"] = max_mib;
  return figures;
}

// Each round times a publish and one large memcpy. Publishing reuses memory from the fourth on.
ResultRow MeasureSnapshot() {
  constexpr int kColdVersions = 3;
  const Master master = StartMaster();
  Member trainer("trainer/0", master.address(), "auto");
  const Weights weights(kTensors, {kWhole});
  const Weights copy(kTensors, {kWhole});
  std::vector<Publication> publications;
  std::vector<Round> seconds;
  int version = 0;
  while (++version <= kColdVersions + kRounds) {
    weights.Fill(version);
    const Instant start = Now();
    publications.push_back(
        Checked(trainer.session.Publish("policy", weights.shards(), {.version = version})));
    const double publishing = SecondsSince(start);
    const Instant copy_start = Now();
    std::memcpy(copy.contiguous().data, weights.contiguous().data, BytesOf(kTensors));
    if (version > kColdVersions) seconds.emplace_back(publishing, SecondsSince(copy_start));
  }
  Member reader("reader/0", master.address(), "auto");
  Check(reader.session.Fetch("policy", copy.shards(), {.version = version - 2}).Wait().status());
  copy.Verify(version - 2);
  return BandwidthFigures(BytesOf(kTensors), seconds);
}

void ServeRollout(const std::string& master, const std::string& transport, int task, int tensors) {
  const Weights weights(tensors, {kWhole});
  Member rollout(absl::StrCat("rollout/", task), master, transport);
  Fetched fetched;
  ServeCommands([&](const std::string& command) {
    if (command == "fetch") {
      fetched =
          Checked(rollout.session.Fetch("policy", weights.shards(), {.serve = true, .delta = false})
                      .Wait());
    } else if (command == "verify") {
      weights.Verify(static_cast<int>(fetched.version));
    }
    return 0;
  });
}

ResultRow MeasureFanOut(const std::string& transport) {
  const Master master = StartMaster();
  const ProcessGroup trainers = StartTrainers(master, transport, 1, kTensorsInFanOut);
  ProcessGroup rollouts;
  for (int task = 0; task < kRollouts; ++task)
    rollouts.push_back(
        StartChild("serve-rollout", master.address(), transport, task, kTensorsInFanOut));
  AskAll(rollouts, "ready");
  double max_copies = 0;
  for (int round = 0; round < kRounds; ++round) {
    AskAll(trainers, "publish");
    AskAll(rollouts, "fetch");
    AskAll(rollouts, "verify");
    max_copies = std::max(max_copies, 1024.0 * AskAll(trainers, "sent") /
                                          static_cast<double>(BytesOf(kTensorsInFanOut)));
  }
  return {{"copies", max_copies}};
}

// Times a Fetch until it asks for the first byte. That includes getting the lists of shards.
ResultRow MeasurePlanning() {
  constexpr int kManyTensors = 100'000;
  constexpr int64_t kWays = 8;
  const auto shards_of = [](std::vector<int32_t>& memory, const Dims& offset, const Dims& shape) {
    ShardGroup shards;
    for (int64_t i = 0; i < kManyTensors; ++i) {
      shards.emplace_back(absl::StrCat("model.layers.", i / 100, ".experts.", i % 100, ".weight"),
                          Shard(TensorView(&memory[i * kWays], shape), offset, {kWays, kWays}));
    }
    return shards;
  };
  const Master master = StartMaster();
  std::list<std::vector<int32_t>> rows;
  std::list<Member> trainers;
  std::vector<Publication> publications;
  for (int task = 0; task < kWays; ++task) {
    Session& session =
        trainers.emplace_back(absl::StrCat("trainer/", task), master.address(), "auto").session;
    const ShardGroup shards =
        shards_of(rows.emplace_back(kManyTensors * kWays, task), {task, 0}, {1, kWays});
    publications.push_back(
        Checked(session.Publish("policy", shards, {.publishers = kWays, .copy = false})));
  }

  std::vector<int32_t> column(kManyTensors * kWays, -1);
  const ShardGroup out = shards_of(column, {0, 3}, {kWays, 1});
  Member reader("reader/0", master.address(), "auto");
  const auto progress = std::make_shared<FetchProgress>();
  const Instant start = Now();
  const Future<Fetched> fetch = reader.session.Fetch("policy", out, {.progress = progress});
  while (progress->total == 0 && !fetch.done()) WaitLimit().Pause(std::chrono::milliseconds(1));
  const double planning = SecondsSince(start);
  Check(fetch.Wait().status());
  for (size_t i = 0; i < column.size(); ++i)
    CheckBytes(column[i] == static_cast<int32_t>(i % kWays));
  return {{"seconds", planning}, {"fetch_seconds", SecondsSince(start)}};
}

}  // namespace tensorferry::scenarios
