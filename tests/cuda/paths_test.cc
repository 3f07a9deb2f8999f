// Which way GPU memory takes, and what that costs.

#include <numeric>

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

using testing::HasSubstr;

INSTANTIATE_TEST_SUITE_P(Over, OnGpu, testing::ValuesIn(Modes()),
                         testing::PrintToStringParamName());

TEST_P(OnGpu, PathIsReportedAndIsTheOneTaken) {
  const auto expect_path = [&](const char* peer) {
    const Path path = Must(plain().PathTo(peer));
    EXPECT_EQ(NameOf(path.gpu), NameOf(ExpectedPath())) << path.gpu_fallback_reason;
    EXPECT_EQ(path.gpu_fallback_reason.empty(), path.gpu != GpuPath::kStaged);
    if (Simulation() == nullptr) return;
    if (path.transport == Transport::kRdma && path.gpu == GpuPath::kStaged) {
      EXPECT_THAT(path.gpu_fallback_reason, testing::ContainsRegex("has no CUDA support|peermem"));
    }
    EXPECT_EQ(Simulation()->bytes_through_host, path.gpu == GpuPath::kStaged ? kLarge : 0);
    if (path.gpu == GpuPath::kStaged) EXPECT_EQ(Simulation()->copies, (kLarge - 1) / (2 << 20) + 1);
    EXPECT_EQ(Simulation()->registrations > 0, path.gpu == GpuPath::kGpuDirect);
    EXPECT_EQ(Simulation()->contexts, 1);  // None on the GPU that was not used.
  };
  AddPeer(kB, [&] {
    ASSERT_OK(Send(GpuData(Pattern(kLarge, 1), SecondGpu()).view(), kA));
    expect_path(kA);
  });
  Start();
  const GpuData out(kLarge);
  ASSERT_OK(Recv(out.view(), kB));
  EXPECT_TRUE(out.Read() == Pattern(kLarge, 1));
  expect_path(kB);
}

// Host memory, or memory on one of two GPUs.
class Placed {
 public:
  static constexpr int kPlaces = 3;

  Placed(Data contents, int place) : host_(std::move(contents)) {
    if (place > 0) gpu_.emplace(host_, place == 1 ? 0 : SecondGpu());
  }
  TensorView view() { return gpu_ ? gpu_->view() : View(host_); }
  Data Read() const { return gpu_ ? gpu_->Read() : host_; }

 private:
  Data host_;
  std::optional<GpuData> gpu_;
};

TEST_P(OnGpu, EveryDirectionToAnotherProcessAnotherWorkerAndItself) {
  const auto for_each_case = [](const auto& use) {
    for (size_t size : {size_t{9}, size_t{70'001}, size_t{(2 << 20) + 5}}) {
      for (int i = 0; i < Placed::kPlaces * Placed::kPlaces; ++i) {
        use(Pattern(size, i), i / Placed::kPlaces, i % Placed::kPlaces);
      }
    }
  };
  AddPeer(kB, [&] {
    for_each_case(
        [&](const Data& data, int from, int) { ASSERT_OK(Send(Placed(data, from).view(), kA)); });
  });
  Start();
  worker_options_.name = kC;
  Worker neighbour = Must(Worker::Start(worker_options_));
  Session beside = Must(neighbour.Join("test"));
  for_each_case([&](const Data& data, int from, int to) {
    Placed source(data, from);
    const Future<void> from_itself = plain().Send("x", source.view(), {.to = kA});
    const Future<void> from_beside = beside.Send("x", source.view(), {.to = kA});
    for (const char* sender : {kA, kB, kC}) {
      Placed out(Data(data.size()), to);
      ASSERT_OK(Recv(out.view(), sender));
      EXPECT_TRUE(out.Read() == data)
          << sender << ": " << data.size() << " bytes, " << from << " to " << to;
    }
    EXPECT_OK(from_itself.Wait());
    EXPECT_OK(from_beside.Wait());
  });
}

TEST_P(OnGpu, GroupSpreadOverHostAndGpus) {
  const auto for_each_round = [](int seed, const auto& use) {
    std::mt19937 sizes(1);
    std::mt19937 places(seed);
    for (size_t largest : {100, 200'000, 200'000}) {
      std::vector<Data> contents;
      std::list<Placed> tensors;
      TensorGroup group;
      for (int i = 0; i < 24; ++i) {
        contents.push_back(Pattern(sizes() % (i % 3 == 0 ? 100 : largest), i));
        // The first sender has only host memory, so its message is eager.
        const int place =
            largest == 100 && seed == 1 ? 0 : static_cast<int>(places() % Placed::kPlaces);
        tensors.emplace_back(seed == 1 ? contents.back() : Data(contents.back().size()), place);
        group.emplace_back(absl::StrCat(i), tensors.back().view());
      }
      use(group);
      auto tensor = tensors.begin();
      for (const Data& expected : contents) EXPECT_TRUE((tensor++)->Read() == expected);
    }
  };
  AddPeer(kB, [&] {
    for_each_round(1, [&](const TensorGroup& group) {
      ASSERT_OK(plain().Send("g", group, {.to = kA}).Wait());
    });
  });
  Start();
  for_each_round(2, [&](const TensorGroup& group) {
    ASSERT_OK(plain().Recv("g", group, {.source = kB}).Wait());
  });
  EXPECT_EQ(Must(plain().PathTo(kB)).gpu, ExpectedPath());
}

TEST_P(OnGpu, ResultIsAllocatedOnTheGpuThatTheSenderNames) {
  AddPeer(kB, [&] {
    const Data data = Pattern(9, 1);
    ASSERT_OK(Send(View(data), absl::StrCat("a/0/cuda:", SecondGpu()).c_str()));
  });
  Start();
  const Tensor tensor = Must(plain().Recv("x", {.source = kB}).Wait()).tensor;
  EXPECT_EQ(tensor.view().device, (DeviceId{DeviceType::kGpu, SecondGpu()}));
  EXPECT_EQ(Download(tensor.view()), Pattern(9, 1));
}

TEST_P(OnGpu, ScatteredBlocksCostAFewCallsPerChunkAndLeaveTheGapsAlone) {
  UseGpu();
  const int64_t count = IsEmulated() ? 2'000 : 20'000;
  constexpr int64_t kBlock = 4096;
  const size_t size = 2 * count * kBlock;
  const auto transfer = [&](const GpuData& pool, int64_t first, const auto& begin) {
    TensorGroup blocks;
    for (int64_t i = 0; i < count; ++i) {
      blocks.emplace_back(absl::StrCat(i),
                          pool.OnGpu({pool.data() + (2 * i + first) * kBlock, {kBlock}}));
    }
    simulated::Controls none;
    simulated::Controls& counts = Simulation() != nullptr ? *Simulation() : none;
    counts.events_recorded = counts.copies = counts.kernels = counts.blocking_calls = 0;
    ASSERT_OK(begin(blocks).Wait());
    if (Simulation() == nullptr) return;
    const int64_t chunks =
        ExpectedPath() == GpuPath::kCudaIpc ? first : count * kBlock / (2 << 20) + 1;
    EXPECT_EQ(counts.kernels, chunks);
    EXPECT_LE(counts.events_recorded, 2 * chunks);
    EXPECT_LE(counts.copies, 2 * chunks);
    EXPECT_EQ(counts.blocking_calls, 0);
  };
  PeerProcess& sender = AddPeer(kB, [&] {
    const GpuData pool(Pattern(size, 1));
    transfer(pool, 0,
             [&](const TensorGroup& blocks) { return plain().Send("kv", blocks, {.to = kA}); });
    AwaitTest();  // Once the pool is freed the receiver unmaps it, which would be counted.
  });
  Start();
  Data expected = Pattern(size, 2);
  const GpuData pool(expected);
  transfer(pool, 1,
           [&](const TensorGroup& blocks) { return plain().Recv("kv", blocks, {.source = kB}); });
  sender.Signal();
  const Data source = Pattern(size, 1);
  for (size_t at = 0; at < size; at += 2 * kBlock)
    std::memcpy(&expected[at + kBlock], &source[at], kBlock);
  EXPECT_TRUE(pool.Read() == expected);
}

TEST_P(OnGpu, BlocksOverCudaIpcAreOneLaunchAndATensorIsOneCopy) {
  SKIP_UNLESS_SIMULATED();
  SKIP_UNLESS_CUDA_IPC();
  constexpr size_t kSize = 32'000 * 4096;
  const std::vector<std::pair<int64_t, int64_t>> shapes = {{20'000, 4096}, {4'000, 32 << 10}};
  PeerProcess& owner = AddPeer(kB, [&] {
    const GpuData cache(Pattern(kSize, 1));
    std::vector<Pool> pools;
    pools.reserve(shapes.size());
    for (const auto& [count, block] : shapes) {
      pools.push_back(Must(plain().Expose(absl::StrCat(block), BlocksOf(cache, block))));
    }
    ASSERT_OK(Send(cache.view(), kA));
    AwaitTest();
    EXPECT_EQ(Simulation()->copies + Simulation()->kernels + Simulation()->events_recorded, 0);
  });
  Start();
  const GpuData out(kSize);
  ASSERT_OK(Recv(out.view(), kB));
  EXPECT_EQ(Simulation()->copies, 1);
  EXPECT_EQ(Simulation()->kernels + Simulation()->bytes_through_host, 0);
  const Data source = Pattern(kSize, 1);
  Data expected = source;
  std::mt19937 random(1);
  for (const auto& [count, block] : shapes) {
    std::vector<int64_t> theirs(count);
    std::iota(theirs.begin(), theirs.end(), 0);
    std::vector<int64_t> ours = theirs;
    for (auto* index : {&theirs, &ours}) std::ranges::shuffle(*index, random);
    Simulation()->copies = Simulation()->kernels = Simulation()->bytes_through_host = 0;
    ASSERT_OK(Must(plain().Open(absl::StrCat(block), kB))
                  .Read({.index = theirs, .local_index = ours}, BlocksOf(out, block))
                  .Wait());
    EXPECT_EQ(Simulation()->kernels, 1);
    EXPECT_EQ(Simulation()->copies, 1);  // Of both lists.
    EXPECT_LT(Simulation()->bytes_through_host, 16 * count + 1000);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(&expected[ours[i] * block], &source[theirs[i] * block], block);
    }
    EXPECT_TRUE(out.Read() == expected);
  }
  owner.Signal();
}

TEST_P(OnGpu, GpusOfOneProcessUsePeerAccessOrSayThatTheyCannot) {
  SKIP_UNLESS_SIMULATED();
  Start();
  constexpr size_t kSize = 4 << 20;
  const auto transfer = [&](GpuData::Allocator allocator, int from) {
    const GpuData source(Pattern(kSize, allocator), from, allocator);
    const GpuData out(kSize, 1 - from);
    const Future<void> sent = plain().Send("x", source.view(), {.to = kA});
    EXPECT_OK(Recv(out.view(), kA));
    EXPECT_OK(sent.Wait());
    EXPECT_TRUE(out.Read() == Pattern(kSize, allocator));
  };
  for (const auto allocator : {GpuData::kPlain, GpuData::kVirtual, GpuData::kStreamOrdered}) {
    transfer(allocator, 0);
  }
  EXPECT_EQ(Simulation()->bytes_through_host, 0);
  EXPECT_EQ(Must(plain().PathTo(kA)).gpu, GpuPath::kCudaIpc);
  Simulation()->has_peer_access = false;
  transfer(GpuData::kPlain, 1);
  EXPECT_EQ(Must(plain().PathTo(kA)).gpu, GpuPath::kStaged);
}

TEST_P(OnGpu, ViewsOfOneAllocationShareOneRegistrationOrMapping) {
  SKIP_UNLESS_SIMULATED();
  SKIP_IF_STAGED();
  constexpr int64_t kView = 32 << 10;
  const int64_t count = IsEmulated() ? 100 : 10'000;
  const auto views_of = [&](const GpuData& pool) {
    TensorGroup views;
    for (int64_t i = 0; i < count; ++i) {
      views.emplace_back(absl::StrCat(i), pool.OnGpu({pool.data() + i % 100 * kView, {kView}}));
    }
    return views;
  };
  AddPeer(kB, [&] {
    const GpuData pool(Pattern(100 * kView, 1));
    for (int i = 0; i < 2; ++i) ASSERT_OK(plain().Send("g", views_of(pool), {.to = kA}).Wait());
    EXPECT_LE(Simulation()->registrations, 2);  // One for each rail.
  });
  Start();
  const GpuData pool(100 * kView);
  const RegisteredMemory registered = Must(worker().Register(pool.view()));
  const int64_t registrations = Simulation()->registrations;
  for (int i = 0; i < 2; ++i) ASSERT_OK(plain().Recv("g", views_of(pool), {.source = kB}).Wait());
  EXPECT_EQ(Simulation()->registrations, registrations);
  EXPECT_EQ(Simulation()->imports, ExpectedPath() == GpuPath::kCudaIpc ? 1 : 0);
  EXPECT_TRUE(pool.Read() == Pattern(100 * kView, 1));
  EXPECT_TRUE(Eventually([] { return Simulation()->ipc_mappings == 0; }));
}

TEST_P(OnGpu, StreamOrderedMemoryStaysOnTheGpus) {
  AddPeer(kB, [&] {
    ASSERT_OK(Send(GpuData(Pattern(kLarge, 1), 0, GpuData::kStreamOrdered).view(), kA));
  });
  Start();
  const GpuData out(kLarge, 0, GpuData::kStreamOrdered);
  ASSERT_OK(Recv(out.view(), kB));
  EXPECT_TRUE(out.Read() == Pattern(kLarge, 1));
  EXPECT_EQ(Must(plain().PathTo(kB)).gpu, ExpectedPath());
  if (Simulation() != nullptr && ExpectedPath() != GpuPath::kStaged) {
    EXPECT_EQ(Simulation()->bytes_through_host, 0);
  }
}

TEST_P(OnGpu, DirectPathThatFailsFallsBackToStagingAndSaysSo) {
  SKIP_UNLESS_SIMULATED();
  SKIP_IF_STAGED();
  const auto check = [&](const char* peer, const auto& transfer) {
    Simulation()->refuses_ipc = Simulation()->refuses_registration = true;
    for (int i = 0; i < 2; ++i) transfer(i);
    const Path path = Must(plain().PathTo(peer));
    EXPECT_EQ(path.gpu, GpuPath::kStaged);
    EXPECT_THAT(path.gpu_fallback_reason,
                HasSubstr(path.transport == Transport::kShm ? "cannot map" : "BAR1"));
  };
  AddPeer(kB,
          [&] { check(kA, [&](int i) { ASSERT_OK(SendPattern("x", kLarge, i, {.to = kA})); }); });
  Start();
  check(kB, [&](int i) { ExpectPattern("x", kLarge, i, {.source = kB}); });
}

TEST_P(OnGpu, StagingCanBeMadeAnError) {
  worker_options_.gpu.allow_staging = false;
  const bool staged = ExpectedPath() == GpuPath::kStaged;
  const Data data = Pattern(kLarge, 1);
  AddPeer(kB, [&] {
    const GpuData source(data);
    const absl::Status sent = Send(source.view(), kA, "from GPU");
    if (!staged) {
      EXPECT_OK(sent);
      return;
    }
    EXPECT_THAT(sent, Fails(kFailedPrecondition, "staged", "not delivered",
                            Must(plain().PathTo(kA)).gpu_fallback_reason));
    EXPECT_OK(Send(View(data), kA, "from host"));
  });
  Start();
  const GpuData out(kLarge);
  if (!staged) {
    ASSERT_OK(Recv(out.view(), kB, "from GPU"));
    EXPECT_TRUE(out.Read() == data);
    return;
  }
  Data on_host(kLarge);
  const Future<Message> never = plain().Recv("from GPU", View(on_host), {.source = kB});
  EXPECT_THAT(Recv(out.view(), kB, "from host"), Fails(kFailedPrecondition, "staged"));
  EXPECT_OK(Recv(View(on_host), kB, "from host"));
  EXPECT_TRUE(on_host == data);
}

TEST_P(OnGpu, MessageBehindOneThatMayNotBeStagedStillLeaves) {
  if (ExpectedPath() != GpuPath::kStaged) GTEST_SKIP() << "this link stages nothing";
  worker_options_.gpu.allow_staging = false;
  const Data data = Pattern(kLarge, 1);
  PeerProcess& sender = AddPeer(kB, [&] {
    const GpuData source(data);
    const Future<void> refused = plain().Send("from GPU", source.view(), {.to = kA});
    const Future<void> behind = plain().Send("from host", View(data), {.to = kA});
    Sync(kA);
    EXPECT_OK(behind.Wait());
    EXPECT_THAT(refused.Wait(), Fails(kFailedPrecondition, "staged"));
  });
  Start();
  Sync(kB);
  sender.Freeze();  // So that it gets both pulls in one poll.
  Data first(kLarge);
  Data second(kLarge);
  const Future<Message> never = plain().Recv("from GPU", View(first), {.source = kB});
  const Future<Message> received = plain().Recv("from host", View(second), {.source = kB});
  sender.Resume();
  EXPECT_OK(received.Wait());
  EXPECT_TRUE(second == data);
}

}  // namespace
}  // namespace tensorferry
