// A paged cache: many small blocks, scattered at both ends.

#include <numeric>
#include <random>

#include "perf/scenarios/scenarios.h"

namespace tensorferry::scenarios {
namespace {

constexpr int64_t kBlocks = 20'000;
constexpr int64_t kPoolBlocks = 2 * kBlocks;
constexpr int64_t kWordsInBlock = 4096 / sizeof(int64_t);
constexpr uint64_t kMoved = kBlocks * 4096;

class Cache {
 public:
  Cache(Worker& worker, bool mapped) {
    if (mapped) {
      mapped_ = Checked(worker.Empty(DType::kUInt8, {2 * kMoved}));
    } else {
      heap_ = Checked(StampedBuffer::Allocate(2 * kMoved));
    }
  }

  int64_t* words() const {
    return static_cast<int64_t*>(heap_ ? heap_->view().data : mapped_.data());
  }
  TensorGroup layers() const { return {{"", TensorView(words(), {kPoolBlocks, kWordsInBlock})}}; }
  TensorView contiguous() const { return {words(), {kBlocks * kWordsInBlock}}; }

 private:
  std::optional<StampedBuffer> heap_;
  Tensor mapped_;
};

std::vector<int64_t> RandomBlocks(std::mt19937& random) {
  std::vector<int64_t> blocks(kPoolBlocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);
  blocks.resize(kBlocks);
  return blocks;
}

void CheckBlock(const int64_t* words, int64_t source) {
  for (int64_t i = 0; i < kWordsInBlock; ++i) CheckBytes(words[i] == source * kWordsInBlock + i);
}

}  // namespace

void ServeBlocks(const std::string& master, const std::string& transport, int mapped) {
  Member owner("owner/0", master, transport);
  const Cache cache(owner.worker, mapped != 0);
  std::iota(cache.words(), cache.words() + kPoolBlocks * kWordsInBlock, 0);
  const Pool pool = Checked(owner.session.Expose("kv", cache.layers()));
  ServeCommands([&](const std::string&) {
    Check(owner.session.Send("contiguous", cache.contiguous(), {.to = "reader/0"}).Wait());
    return 0;
  });
}

ResultRow MeasureScatter(const std::string& transport, bool mapped) {
  const Master master = StartMaster();
  const auto owner = StartChild("serve-blocks", master.address(), transport, mapped ? 1 : 0);
  Member reader("reader/0", master.address(), transport);
  const Cache cache(reader.worker, mapped);
  const RemotePool remote = Checked(reader.session.Open("kv", "owner/0"));
  std::mt19937 random(1);  // The same blocks in every run.
  std::vector<double> submitting;
  std::vector<Round> seconds;
  for (int round = 0; round < 3 * kRounds; ++round) {
    const std::vector<int64_t> from = RandomBlocks(random);
    const std::vector<int64_t> to = RandomBlocks(random);
    const Instant start = Now();
    const Future<void> read = remote.Read({.index = from, .local_index = to}, cache.layers());
    submitting.push_back(SecondsSince(start));
    Check(read.Wait());
    const double scattered = SecondsSince(start);
    for (int64_t i = 0; i < kBlocks; ++i)
      CheckBlock(cache.words() + to[i] * kWordsInBlock, from[i]);

    seconds.emplace_back(scattered, SecondsToReceive(reader.session, *owner, cache.contiguous()));
    for (int64_t i = 0; i < kBlocks; ++i) CheckBlock(cache.words() + i * kWordsInBlock, i);
  }
  ResultRow figures = BandwidthFigures(kMoved, seconds);
  figures["submit_ms"] = 1000 * Median(submitting);
  return figures;
}

}  // namespace tensorferry::scenarios
