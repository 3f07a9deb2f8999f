// Snapshots and checksums of GPU memory.

#include <numeric>

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

TEST_P(OnGpu, SnapshotLiesBetweenEarlierAndLaterWorkOnTheCallersStream) {
  UseGpu();
  Start();
  for (const char* device : {"", "cuda:0"}) {
    const GpuData tensor(Pattern(kLarge, 1));
    const GpuData step(Pattern(kLarge, 2));
    const GpuData next_step(Pattern(kLarge, 3));
    const HeldStream stream;
    stream.QueueCopy(step.view(), tensor.view());
    const Publication published = Must(plain().Publish("policy", {{"w", tensor.view()}},
                                                       {.stream = stream.get(), .device = device}));
    stream.QueueCopy(next_step.view(), tensor.view());
    const Future<Fetched> fetch = plain().Fetch("policy", {});
    EXPECT_THAT(fetch.Wait(absl::Milliseconds(50)), Fails(kDeadlineExceeded));
    stream.Finish();
    EXPECT_TRUE(BytesOf(Must(fetch.Wait()).tensors.at(0).second) == Pattern(kLarge, 2));
    EXPECT_TRUE(tensor.Read() == Pattern(kLarge, 3));
  }
}

TEST_P(OnGpu, SnapshotPacksAndCastsTensorsOfEveryDevice) {
  if (IsEmulated()) GTEST_SKIP() << "it moves more than the emulator can in good time";
  constexpr int64_t kSide = 1100;  // More than one piece of float64.
  std::vector<float> values(kSide * kSide);
  std::iota(values.begin(), values.end(), 0.0F);
  std::vector<double> transposed(values.size());
  for (size_t i = 0; i < values.size(); ++i) transposed[i] = values[i % kSide * kSide + i / kSide];
  Start();
  const GpuData first(values.size() * sizeof(float));
  const GpuData second(values.size() * sizeof(float), SecondGpu());
  first.Write(values.data());
  second.Write(values.data());
  const auto view_of = [](void* data) {
    return TensorView(data, DType::kFloat32, {kSide, kSide}, {1, kSide});
  };
  const ShardGroup shards = {{"first", first.OnGpu(view_of(first.data()))},
                             {"second", second.OnGpu(view_of(second.data()))},
                             {"host", view_of(values.data())}};
  const HeldStream stream;
  stream.Release();
  for (const char* device : {"cpu", "cuda:0"}) {
    const Publication published = Must(plain().Publish(
        "policy", shards, {.stream = stream.get(), .dtype = DType::kFloat64, .device = device}));
    for (const auto& [name, tensor] : Must(plain().Fetch("policy", {}).Wait()).tensors) {
      ASSERT_EQ(tensor.dtype(), DType::kFloat64);
      EXPECT_TRUE(std::equal(transposed.begin(), transposed.end(), tensor.data<double>())) << name;
    }
  }
}

TEST_P(OnGpu, SnapshotOfManyTensorsIsOneLaunchAndCrossesTheBusOnce) {
  SKIP_UNLESS_SIMULATED();
  Start();
  constexpr int64_t kCount = 50;
  constexpr int64_t kElements = 10'000;
  const GpuData weights(Pattern(kCount * kElements * sizeof(float), 1));
  ShardGroup shards;
  for (int64_t i = 0; i < kCount; ++i) {
    shards.emplace_back(
        absl::StrCat(i),
        weights.OnGpu(
            {weights.data() + i * kElements * sizeof(float), DType::kFloat32, {kElements}}));
  }
  for (const int64_t to_host : {0, 1}) {
    Simulation()->kernels = Simulation()->copies = Simulation()->bytes_through_host = 0;
    const Publication published = Must(plain().Publish(
        "policy", shards, {.dtype = DType::kBFloat16, .device = to_host != 0 ? "cpu" : "cuda:0"}));
    weights.Read();  // Waits for the default stream.
    EXPECT_EQ(Simulation()->kernels, 1);
    EXPECT_EQ(Simulation()->copies, 1);  // Of its tables.
    EXPECT_NEAR(Simulation()->bytes_through_host, to_host * kCount * kElements * 2, 10'000);
  }
}

TEST_P(OnGpu, SnapshotReachesAnotherGpuWithoutPeerAccess) {
  SKIP_UNLESS_SIMULATED();
  Simulation()->has_peer_access = false;
  Start();
  const std::vector<float> values = {1, 2, 3, 4, 5, 6};
  const GpuData weights(values.size() * sizeof(float));
  weights.Write(values.data());
  const Publication published = Must(plain().Publish(
      "policy", {{"w", weights.OnGpu({weights.data(), DType::kFloat32, {2, 3}, {1, 2}})}},
      {.dtype = DType::kFloat64, .device = "cuda:1"}));
  const Tensor fetched = Must(plain().Fetch("policy", {}).Wait()).tensors.at(0).second;
  EXPECT_THAT(std::vector(fetched.data<double>(), fetched.data<double>() + 6),
              testing::ElementsAre(1, 3, 5, 2, 4, 6));
}

TEST_P(OnGpu, SnapshotTakesGpuMemoryOnlyIfStagingIsForbidden) {
  SKIP_UNLESS_SIMULATED();
  Start();
  constexpr int64_t kSize = 4 << 20;
  const GpuData tensor(kSize);
  const ShardGroup shards = {{"w", tensor.view()}};
  WorkerOptions options = worker_options_;
  options.name = "direct/0";
  options.master = master().address();
  options.gpu.allow_staging = false;
  Worker direct = Must(Worker::Start(options));
  Session without_staging = Must(direct.Join("other"));

  const Pool warms_up = Must(plain().Expose("kv", BlocksOf(tensor, kSize)));
  const int64_t on_gpu = Simulation()->device_bytes;
  const int64_t pinned = Simulation()->pinned_bytes;
  const Publication on_host = Must(plain().Publish("policy", shards));
  EXPECT_EQ(Simulation()->device_bytes, on_gpu);
  EXPECT_EQ(Simulation()->pinned_bytes, pinned + kSize);
  const Publication in_place = Must(without_staging.Publish("policy", shards));
  EXPECT_EQ(Simulation()->device_bytes, on_gpu + kSize);

  const int64_t capacity = Simulation()->capacity.exchange(on_gpu + kSize);
  EXPECT_THAT(without_staging.Publish("policy", shards, {.version = 1}),
              Fails(kResourceExhausted, "GPU 0", "copy=False"));
  Simulation()->capacity = capacity;
}

TEST_P(OnGpu, ChecksumsAgreeBetweenTheHostAndAGpu) {
  PeerProcess& other = AddPeer(kB, [&] {
    std::list<GpuData> tensors;
    std::list<Publication> published;
    for (int version = 0; version < 4; ++version) {
      const GpuData& tensor = tensors.emplace_back(Pattern(kLarge, version % 2));
      const bool copy = version < 2;
      published.push_back(Must(plain().Publish("policy", {{"w", tensor.view()}},
                                               {.version = version,
                                                .publishers = 2,
                                                .copy = copy,
                                                .device = copy ? "cuda:0" : "",
                                                .keep = {}})));
    }
    AwaitTest();
  });
  Start();
  const Data on_host = Pattern(kLarge, 0);
  for (int version = 0; version < 4; ++version) {
    const Publication own = Must(
        plain().Publish("policy", {{"w", View(on_host)}}, {.version = version, .publishers = 2}));
    const absl::Status status = plain().Fetch("policy", {.version = version}).Wait().status();
    if (version % 2 == 0) {
      EXPECT_OK(status);
    } else {
      EXPECT_THAT(status, Fails(kInvalidArgument, kA, kB, "different values"));
    }
  }
  other.Signal();
}

TEST_P(OnGpu, ChecksumsLeaveTheBytesOnTheGpu) {
  SKIP_UNLESS_SIMULATED();
  Start();
  const GpuData one(Pattern(kLarge, 1));
  const GpuData same(Pattern(kLarge, 1));
  const GpuData out(kLarge);
  const Future<void> sent = plain().Send("x", {{"a", one.view()}, {"b", same.view()}}, {.to = kA});
  ASSERT_OK(plain().Recv("x", {{"a", out.view()}, {"b", out.view()}}, {.source = kA}).Wait());
  EXPECT_EQ(Simulation()->kernels, 2);
  EXPECT_LT(Simulation()->bytes_through_host, 4096);
}

TEST_P(OnGpu, TiedDestinationAndUnreceivingWork) {
  AddPeer(kB, [&] {
    const GpuData data(Pattern(kLarge, 1));
    for (int seed : {1, 2}) {
      const Data other = Pattern(kLarge, seed);
      ASSERT_OK(plain().Send("x", {{"a", data.view()}, {"b", View(other)}}, {.to = kA}).Wait());
    }
  });
  Start();
  const GpuData out(kLarge);
  const TensorGroup tied = {{"a", out.view()}, {"b", out.view()}};
  for (int round = 0; round < 2; ++round) {
    out.Write(Data(kLarge).data());
    const Future<Message> received = plain().Recv("x", tied, {.source = kB});
    ASSERT_OK(received.Wait());
    EXPECT_TRUE(out.Read() == Pattern(kLarge, 1));
    if (round == 0) ASSERT_OK(plain().Unreceive(received));
  }
  EXPECT_THAT(plain().Recv("x", tied, {.source = kB}).Wait(), Fails(kInvalidArgument, "differ"));
  EXPECT_OK(plain().Recv("x", {.source = kB}).Wait());
}

}  // namespace
}  // namespace tensorferry
