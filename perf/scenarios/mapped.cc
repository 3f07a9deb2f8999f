// 64 MiB from mapped memory that its owner has just written, beside one thread's memcpy.

#include <numeric>

#include "perf/scenarios/scenarios.h"

namespace tensorferry::scenarios {
namespace {

constexpr int64_t kMappedWords = (64 << 20) / sizeof(int64_t);
constexpr int kMappedRounds = 3 * kRounds;

std::span<int64_t> WordsOf(const TensorView& view) {
  return {static_cast<int64_t*>(view.data), kMappedWords};
}

void CheckCounts(std::span<const int64_t> words, int64_t first) {
  for (const int64_t word : words) CheckBytes(word == first++);
}

}  // namespace

void ServeMapped(const std::string& master) {
  Member owner("owner/0", master, "shm");
  const Tensor tensor = Checked(owner.worker.Empty(DType::kInt64, {kMappedWords}));
  const std::span<int64_t> words = WordsOf(tensor.view());
  std::vector<Publication> publications;
  int version = 0;
  ServeCommands([&](const std::string& command) {
    if (command == "write") {
      std::iota(words.begin(), words.end(), ++version);
    } else if (command == "publish") {
      publications.push_back(Checked(
          owner.session.Publish("policy", {{"w", Shard(tensor.view())}}, {.version = version})));
    } else {
      Check(owner.session.Send("contiguous", tensor.view(), {.to = "reader/0"}).Wait());
    }
    return 0;
  });
}

ResultRow MeasureMapped(const std::string& source) {
  const Master master = StartMaster();
  ProcessGroup owner;
  owner.push_back(StartChild("serve-mapped", master.address()));
  Member reader("reader/0", master.address(), "shm");
  // Both of memcpy's buffers have huge pages where the host has any, as NumPy's do.
  const Tensor out = Checked(reader.worker.Empty(DType::kInt64, {kMappedWords}));
  const Tensor own = Checked(reader.worker.Empty(DType::kInt64, {kMappedWords}));
  const auto seconds_to_fetch = [&](int version) {
    AskAll(owner, "publish");
    const Instant start = Now();
    Check(reader.session
              .Fetch("policy", {{"w", Shard(out.view())}}, {.version = version, .delta = false})
              .Wait()
              .status());
    return SecondsSince(start);
  };
  std::vector<Round> seconds;
  for (int version = 1; version <= kMappedRounds; ++version) {
    AskAll(owner, "write");
    const double ours = source == "snapshot"
                            ? seconds_to_fetch(version)
                            : SecondsToReceive(reader.session, *owner[0], out.view());
    CheckCounts(WordsOf(out.view()), version);

    const std::span<int64_t> words = WordsOf(own.view());
    std::iota(words.begin(), words.end(), -version);
    const Instant start = Now();
    std::memcpy(out.data(), own.data(), words.size_bytes());
    seconds.emplace_back(ours, SecondsSince(start));
    CheckCounts(WordsOf(out.view()), -version);
  }
  return BandwidthFigures(kMappedWords * sizeof(int64_t), seconds);
}

}  // namespace tensorferry::scenarios
