// Virtual memory, memory that is released while it is served, and how long peers keep it mapped.

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

constexpr size_t kSegments = 3;
constexpr size_t kSpanning = kSegments * GpuData::kSegment;

TEST_P(OnGpu, ViewOfUnmappedAddressesIsRefused) {
  Start();
  GpuData memory(kSpanning, 0, GpuData::kVirtual);
  EXPECT_THAT(Send(memory.OnGpu({memory.data(), {kSpanning + 1}}), kA),
              Fails(kInvalidArgument, "past the end"));
  memory.Unmap(1);
  EXPECT_THAT(Send(memory.view(), kA), Fails(kInvalidArgument, "past the end"));
  EXPECT_THAT(Recv(memory.view(), kA), Fails(kInvalidArgument, "past the end"));
}

TEST_P(OnGpu, VirtualMemoryIsReadInPlaceAndNeverStale) {
  AddPeer(kB, [&] {
    GpuData source(kSpanning, 0, GpuData::kVirtual);
    for (size_t round = 0; round < kSegments; ++round) {
      source.Write(Pattern(kSpanning, round).data());
      ASSERT_OK(Send(source.view(), kA));
      source.Unmap(round);
      source.Map(round);
    }
    if (Simulation() != nullptr && ExpectedPath() == GpuPath::kCudaIpc) {
      EXPECT_EQ(Simulation()->copies + Simulation()->kernels, 0);
    }
  });
  Start();
  const GpuData out(kSpanning, SecondGpu(), GpuData::kVirtual);
  for (size_t round = 0; round < kSegments; ++round) {
    ASSERT_OK(Recv(out.view(), kB));
    EXPECT_TRUE(out.Read() == Pattern(kSpanning, round)) << round;
  }
  EXPECT_EQ(Must(plain().PathTo(kB)).gpu, ExpectedPath());
  if (Simulation() != nullptr && ExpectedPath() == GpuPath::kCudaIpc) {
    EXPECT_EQ(Simulation()->copies, kSegments);
    EXPECT_EQ(Simulation()->bytes_through_host, 0);
    EXPECT_TRUE(Eventually([] { return Simulation()->ipc_mappings == 0; }));
  }
}

TEST_P(OnGpu, VirtualMemoryThatCannotBeMappedStillStaysOnTheGpus) {
  SKIP_UNLESS_CUDA_IPC();
  AddPeer(kB, [&] {
    for (const auto allocator : {GpuData::kVirtualUnexportable, GpuData::kVirtual}) {
      ASSERT_OK(Send(GpuData(Pattern(kSpanning, allocator), 0, allocator).view(), kA));
    }
  });
  Start();
  if (Simulation() != nullptr) Simulation()->imports_descriptors = false;
  const GpuData out(kSpanning);
  for (const auto allocator : {GpuData::kVirtualUnexportable, GpuData::kVirtual}) {
    ASSERT_OK(Recv(out.view(), kB));
    EXPECT_TRUE(out.Read() == Pattern(kSpanning, allocator));
  }
  EXPECT_EQ(Must(plain().PathTo(kB)).gpu, GpuPath::kCudaIpc);
  if (Simulation() != nullptr) EXPECT_EQ(Simulation()->bytes_through_host, 0);
}

TEST_P(OnGpu, MemoryThatWasReleasedIsNoLongerServed) {
  PeerProcess& owner = AddPeer(kB, [&] {
    GpuData memory(Pattern(kSpanning, 1), 0, GpuData::kVirtual);
    const Pool pool = Must(plain().Expose("kv", BlocksOf(memory, kSpanning), {.writable = true}));
    const Publication published =
        Must(plain().Publish("policy", {{"w", memory.view()}}, {.copy = false}));
    AwaitTest();
    memory.Unmap(1);
    SignalTest();
    AwaitTest();
    memory.Map(1);  // As if for another tensor.
    SignalTest();
    AwaitTest();
  });
  Start();
  const GpuData out(kSpanning);
  const RemotePool remote = Must(plain().Open("kv", kB));
  ASSERT_OK(plain().Fetch("policy", {{"w", out.view()}}, {}).Wait());
  for (int round = 0; round < 2; ++round) {
    owner.Signal();
    owner.Await();
    const auto is_refused = Fails(kFailedPrecondition, "freed or unmapped");
    EXPECT_THAT(plain().Fetch("policy", {{"w", out.view()}}, {}).Wait(), is_refused);
    EXPECT_THAT(remote.Read({.index = {{0}}}, BlocksOf(out, kSpanning)).Wait(), is_refused);
    EXPECT_THAT(remote.Write({.index = {{0}}}, BlocksOf(out, kSpanning)).Wait(), is_refused);
  }
  owner.Signal();
}

TEST_P(OnGpu, MemoryThatIsUnmappedBeforeItsReceiveFailsTheSend) {
  SKIP_UNLESS_CUDA_IPC();
  Start();
  GpuData memory(Pattern(kSpanning, 1), 0, GpuData::kVirtual);
  const GpuData out(kSpanning);
  const Future<void> sent = plain().Send("x", memory.view(), {.to = kA});
  memory.Unmap(1);
  const Future<Message> received = plain().Recv("x", out.view(), {.source = kA});
  EXPECT_THAT(sent.Wait(), Fails(kFailedPrecondition, "freed or unmapped"));
  received.Cancel();
  EXPECT_FALSE(received.Wait().ok());
  memory.Map(1);
}

TEST_P(OnGpu, PreparedTransferWhoseMemoryWasFreedIsRefused) {
  Start();
  const GpuData cache(Pattern(kLarge, 1));
  const Pool pool = Must(plain().Expose("kv", BlocksOf(cache, kLarge)));
  std::optional<GpuData> out(kLarge);
  const PreparedTransfer read =
      Must(Must(plain().Open("kv", kA)).PrepareRead({.index = {{0}}}, BlocksOf(*out, kLarge)));
  ASSERT_OK(read.Run().Wait());
  out.emplace(kLarge);
  EXPECT_THAT(read.Run().Wait(), Fails(kFailedPrecondition, "freed or unmapped"));
}

TEST_P(OnGpu, MappingsLastUntilTheirMemoryIsRetiredOrFreed) {
  SKIP_UNLESS_SIMULATED();
  SKIP_UNLESS_CUDA_IPC();
  PeerProcess& owner = AddPeer(kB, [&] {
    const GpuData weights(Pattern(kLarge, 1));
    const GpuData cache(Pattern(kLarge, 2));
    std::optional<GpuData> sent(kLarge);
    Pool pool = Must(plain().Expose("kv", BlocksOf(cache, kLarge)));
    const Publication published =
        Must(plain().Publish("policy", {{"w", weights.view()}}, {.copy = false}));
    ASSERT_OK(Send(sent->view(), kA));
    AwaitTest();
    published.Retire();
    SignalTest();
    AwaitTest();
    pool.Close();
    SignalTest();
    AwaitTest();
    sent.reset();
    AwaitTest();
  });
  Start();
  const GpuData out(kLarge);
  ASSERT_OK(Recv(out.view(), kB));
  for (const absl::Duration pause : {absl::Milliseconds(2200), absl::ZeroDuration()}) {
    ASSERT_OK(plain().Fetch("policy", {{"w", out.view()}}, {}).Wait());
    ASSERT_OK(Must(plain().Open("kv", kB)).Read({.index = {{0}}}, BlocksOf(out, kLarge)).Wait());
    absl::SleepFor(pause);  // As a reader that comes only now and then.
  }
  EXPECT_EQ(Simulation()->imports, 3);
  for (const int left : {2, 1}) {
    owner.Signal();
    owner.Await();
    EXPECT_EQ(Simulation()->ipc_mappings, left);
  }
  owner.Signal();
  EXPECT_TRUE(Eventually([] { return Simulation()->ipc_mappings == 0; }));
  owner.Signal();
}

TEST_P(OnGpu, MappingsEndWithTheirOwner) {
  SKIP_UNLESS_SIMULATED();
  SKIP_UNLESS_CUDA_IPC();
  PeerProcess& owner = AddPeer(kB, [&] {
    const GpuData source(kLarge);
    ASSERT_OK(Send(source.view(), kA));
    AwaitTest();
  });
  Start();
  const GpuData out(kLarge);
  ASSERT_OK(Recv(out.view(), kB));
  EXPECT_EQ(Simulation()->ipc_mappings, 1);
  owner.Kill();
  EXPECT_TRUE(Eventually([] { return Simulation()->ipc_mappings == 0; }));
}

}  // namespace
}  // namespace tensorferry
