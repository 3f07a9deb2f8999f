// Pools and publications in GPU memory.

#include <numeric>

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

TEST_P(OnGpu, BlocksOfEverySizeAreReadAndWrittenWhereTheIndexSays) {
  const std::vector<int64_t> sizes = {3, 4096, 64 << 10};
  const std::vector<int64_t> theirs = {9, 2, 3, 4, 0, 7, 5};
  const std::vector<int64_t> ours = {1, 8, 6, 7, 4, 0, 2};
  const auto moved = [](int64_t block, const auto& from_index, const Data& from, const auto& index,
                        Data to) {
    for (size_t i = 0; i < index.size(); ++i)
      std::memcpy(&to[index[i] * block], &from[from_index[i] * block], block);
    return to;
  };
  AddPeer(kB, [&] {
    for (int64_t block : sizes) {
      const GpuData cache(Pattern(10 * block, 1));
      const Pool pool =
          Must(plain().Expose(absl::StrCat(block), BlocksOf(cache, block), {.writable = true}));
      ASSERT_OK(plain().Recv("written", {.source = kA}).Wait());
      EXPECT_TRUE(cache.Read() ==
                  moved(block, ours, Pattern(10 * block, 3), theirs, Pattern(10 * block, 1)));
    }
  });
  Start();
  for (int64_t block : sizes) {
    const RemotePool remote = Must(plain().Open(absl::StrCat(block), kB));
    const GpuData out(Pattern(10 * block, 2));
    ASSERT_OK(remote.Read({.index = theirs, .local_index = ours}, BlocksOf(out, block)).Wait());
    EXPECT_TRUE(out.Read() ==
                moved(block, theirs, Pattern(10 * block, 1), ours, Pattern(10 * block, 2)));
    const GpuData in(Pattern(10 * block, 3));
    ASSERT_OK(remote
                  .Write({.index = theirs, .local_index = ours}, BlocksOf(in, block),
                         {.notice = "written"})
                  .Wait());
  }
  EXPECT_EQ(Must(plain().PathTo(kB)).gpu, ExpectedPath());
}

TEST_P(OnGpu, ReadersWaitForTheStreamOfALeaseOrAPublication) {
  PeerProcess& owner = AddPeer(kB, [&] {
    const GpuData result(Pattern(kLarge, 1));
    const GpuData tensor(Pattern(kLarge, 2));
    Pool pool = Must(plain().Expose("kv", BlocksOf(tensor, kLarge)));
    const HeldStream stream;
    stream.QueueCopy(result.view(), tensor.view());
    const BlockLease lease = Must(pool.Lease({0}, {.ttl = kLongWait, .stream = stream.get()}));
    const Publication published = Must(plain().Publish(
        "policy", {{"w", tensor.view()}}, {.meta = lease.ticket(), .stream = stream.get()}));
    AwaitTest();
    stream.Release();
    EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
    EXPECT_OK(published.WaitFetched(1));
    AwaitTest();
  });
  Start();
  const std::string ticket = Must(plain().Fetch("policy", ShardGroup(), {}).Wait()).meta;
  const GpuData out(kLarge);
  const Future<void> read =
      Must(plain().Open("kv", kB)).Read({.ticket = ticket}, BlocksOf(out, kLarge));
  const Future<Fetched> fetch = plain().Fetch("policy", {.device = "cuda:0"});
  EXPECT_THAT(read.Wait(kAWhile), Fails(kDeadlineExceeded));
  EXPECT_FALSE(fetch.done());
  owner.Signal();
  EXPECT_OK(read.Wait());
  EXPECT_TRUE(out.Read() == Pattern(kLarge, 1));
  EXPECT_TRUE(Download(Must(fetch.Wait()).tensors.at(0).second.view()) == Pattern(kLarge, 1));
  owner.Signal();
}

TEST_P(OnGpu, FetchWaitsForItsStreamAndReshardsAndCasts) {
  UseGpu();
  constexpr int64_t kSide = 300;
  std::vector<float> whole(kSide * kSide);
  std::iota(whole.begin(), whole.end(), 0.0F);
  AddPeer(kB, [&] {
    const GpuData weights(whole.size() * sizeof(float));
    weights.Write(whole.data());
    const TensorView view = weights.OnGpu({weights.data(), DType::kFloat32, {kSide, kSide}});
    EXPECT_OK(Must(plain().Publish("policy", {{"w", view}}, {.device = "cuda:0"})).WaitFetched(1));
  });
  Start();
  // Columns 100 to 199 go into the middle of a buffer three times as wide, in two dtypes.
  const GpuData same(Data(whole.size() * sizeof(float)));
  const GpuData wider(Data(whole.size() * sizeof(double)));
  const auto columns = [&](const GpuData& memory, DType dtype) {
    return Shard(
        memory.OnGpu({memory.data() + 100 * SizeOf(dtype), dtype, {kSide, 100}, {kSide, 1}}),
        {0, 100}, {kSide, kSide});
  };
  const HeldStream stream;
  const Future<Fetched> fetch = plain().Fetch(
      "policy", {{"w", columns(same, DType::kFloat32)}, {"w", columns(wider, DType::kFloat64)}},
      {.cast = true, .stream = stream.get()});
  EXPECT_THAT(fetch.Wait(kAWhile), Fails(kDeadlineExceeded));
  stream.Release();
  ASSERT_OK(fetch.Wait());
  if (Simulation() != nullptr && ExpectedPath() != GpuPath::kStaged) {
    EXPECT_LT(Simulation()->bytes_through_host, 4096);  // The kernels' tables.
  }
  for (size_t i = 0; i < whole.size(); ++i) {
    if (i % kSide < 100 || i % kSide >= 200) whole[i] = 0;
  }
  const std::vector<double> doubles(whole.begin(), whole.end());
  EXPECT_EQ(std::memcmp(same.Read().data(), whole.data(), same.size()), 0);
  EXPECT_EQ(std::memcmp(wider.Read().data(), doubles.data(), wider.size()), 0);
}

}  // namespace
}  // namespace tensorferry
