// Mapped host memory on its way from and to a GPU.

#include "tests/cuda/on_gpu.h"
#include "tests/support/peers_blocks.h"

namespace tensorferry {
namespace {

TEST_P(OnGpu, PinnedSnapshotIsMappedByItsReader) {
  SKIP_UNLESS_MAPPED();
  const size_t size = 3 * kLarge;
  AddPeer(kB, [&] {
    const GpuData weights(Pattern(size, 1));
    const GpuData bias(Pattern(100, 2));
    const Publication published =
        Must(plain().Publish("policy", {{"w", weights.view()}, {"b", bias.view()}}));
    Sync(kA);
  });
  Start();
  const GpuData weights(size);
  Data bias(100);
  ASSERT_OK(plain().Fetch("policy", {{"w", weights.view()}, {"b", View(bias)}}, {}).Wait());
  EXPECT_TRUE(weights.Read() == Pattern(size, 1));
  EXPECT_TRUE(bias == Pattern(100, 2));
  EXPECT_EQ(CountPeersBlocks(), 1);
  Sync(kB);
}

TEST_P(OnGpu, SnapshotIsTakenWhereTheDriverCannotPinMappedMemory) {
  SKIP_UNLESS_SIMULATED();
  Simulation()->registers_host_memory = false;
  Start();
  const GpuData weights(Pattern(kLarge, 1));
  const Publication published = Must(plain().Publish("policy", {{"w", weights.view()}}));
  const Fetched fetched = Must(plain().Fetch("policy", {}).Wait());
  EXPECT_TRUE(BytesOf(fetched.tensors.at(0).second) == Pattern(kLarge, 1));
  Simulation()->registers_host_memory = true;
}

TEST_P(OnGpu, MappedAndOtherTensorsTakeTurnsOnTheirWayToAGpu) {
  SKIP_UNLESS_MAPPED();
  constexpr int kTensors = 6;
  AddPeer(kB, [&] {
    std::list<Data> others;
    std::list<Tensor> mapped;
    TensorGroup group;
    for (int i = 0; i < kTensors; ++i) {
      TensorView view = View(others.emplace_back(Pattern(kLarge, i)));
      if (i % 2 == 0) {
        view = mapped.emplace_back(Must(worker().Empty(view.dtype, view.shape))).view();
        std::memcpy(view.data, others.back().data(), kLarge);
      }
      group.emplace_back(absl::StrCat(i), view);
    }
    ASSERT_OK(plain().Send("x", group, {.to = kA}).Wait());
  });
  Start();
  std::list<GpuData> outs;
  TensorGroup group;
  for (int i = 0; i < kTensors; ++i)
    group.emplace_back(absl::StrCat(i), outs.emplace_back(kLarge).view());
  ASSERT_OK(plain().Recv("x", group, {.source = kB}).Wait());
  for (int i = 0; const GpuData& out : outs) EXPECT_TRUE(out.Read() == Pattern(kLarge, i++)) << i;
}

TEST_P(OnGpu, MappedMemoryWaitsForABusyGpuInBoundedBuffersAndCanBeTakenBack) {
  SKIP_UNLESS_MAPPED();
  SKIP_UNLESS_SIMULATED();
  constexpr int64_t kSize = 128 << 20;
  PeerProcess& sender = AddPeer(kB, [&] {
    const Tensor tensor = Must(worker().Empty(DType::kUInt8, {kSize}));
    std::memcpy(tensor.data(), Pattern(kSize, 1).data(), kSize);
    const Future<void> cancelled = plain().Send("cancelled", tensor.view(), {.to = kA});
    const Future<void> kept = plain().Send("kept", tensor.view(), {.to = kA});
    AwaitTest();
    cancelled.Cancel();
    EXPECT_THAT(cancelled.Wait(), Fails(kCancelled));
    EXPECT_THAT(kept.Wait(kAWhile), Fails(kDeadlineExceeded));
    SignalTest();
    EXPECT_OK(kept.Wait());
  });
  Start();
  const GpuData out(kSize);
  const GpuData other(kSize);
  Simulation()->stalled = true;
  const Future<Message> cancelled = plain().Recv("cancelled", other.view(), {.source = kB});
  const Future<Message> kept = plain().Recv("kept", out.view(), {.source = kB});
  EXPECT_TRUE(Eventually([] { return Simulation()->pinned_bytes >= 16 << 20; }));
  sender.Signal();
  sender.Await();
  EXPECT_LE(Simulation()->pinned_bytes, 64 << 20);
  Simulation()->stalled = false;
  EXPECT_THAT(cancelled.Wait(), Fails(kAborted));
  ASSERT_OK(kept.Wait());
  EXPECT_TRUE(out.Read() == Pattern(kSize, 1));
}

TEST_P(OnGpu, ManyMappedMessagesForABusyGpuHoldUpNoneForTheHost) {
  SKIP_UNLESS_MAPPED();
  SKIP_UNLESS_SIMULATED();
  constexpr int kMessages = 600;  // More than a link's grants, beyond those that get staged.
  constexpr int64_t kSize = 128 << 10;
  PeerProcess& sender = AddPeer(kB, [&] {
    const Tensor tensor = Must(worker().Empty(DType::kUInt8, {kSize}));
    std::memcpy(tensor.data(), Pattern(kSize, 1).data(), kSize);
    std::list<Future<void>> sends;
    for (int i = 0; i < kMessages; ++i)
      sends.push_back(plain().Send("x", tensor.view(), {.to = kA}));
    AwaitTest();
    EXPECT_OK(Send(tensor.view(), kA, "to host"));
    for (const Future<void>& send : sends) EXPECT_OK(send.Wait());
  });
  Start();
  const GpuData out(kMessages * kSize);
  Simulation()->stalled = true;
  std::list<Future<Message>> receives;
  for (int i = 0; i < kMessages; ++i)
    receives.push_back(
        plain().Recv("x", out.OnGpu({out.data() + i * kSize, {kSize}}), {.source = kB}));
  EXPECT_TRUE(Eventually([] { return Simulation()->pinned_bytes >= 16 << 20; }));
  sender.Signal();
  Data on_host(kSize);
  EXPECT_OK(plain().Recv("to host", View(on_host), {.source = kB}).Wait(kLongWait));
  EXPECT_TRUE(on_host == Pattern(kSize, 1));
  Simulation()->stalled = false;
  for (const Future<Message>& receive : receives) EXPECT_OK(receive.Wait());
}

}  // namespace
}  // namespace tensorferry
