// A GPU whose work waits for a transfer, as a collective does when a rank joins it only afterwards.

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

// Every other piece of `width` bytes.
TensorView Halved(const GpuData& memory, int64_t width) {
  return memory.OnGpu({memory.data(),
                       DType::kUInt8,
                       {static_cast<int64_t>(memory.size()) / width / 2, width},
                       {2 * width, 1}});
}

Data Halved(const Data& data, size_t width) {
  Data half;
  for (size_t i = 0; i < data.size(); ++i) {
    if (i / width % 2 == 0) half.push_back(data[i]);
  }
  return half;
}

TEST_P(OnGpu, FirstStridedFetchEndsWhileItsPublishersGpuWaits) {
  constexpr size_t kSize = 1 << 20;
  PeerProcess& owner = AddPeer(kB, [&] {
    const GpuData weights(Pattern(kSize, 1));
    const Publication published = Must(
        plain().Publish("policy", {{"narrow", Halved(weights, 4)}, {"wide", Halved(weights, 512)}},
                        {.copy = false}));
    if (Simulation() != nullptr) Simulation()->blocking_calls = 0;
    const HeldStream barrier;
    if (Simulation() != nullptr) Simulation()->allocating_waits = true;
    SignalTest();
    AwaitTest();
    if (Simulation() != nullptr) EXPECT_EQ(Simulation()->blocking_calls, 0);
  });
  Start();
  owner.Await();
  for (const char* device : {"cuda:0", "cpu"}) {
    for (const auto& [name, tensor] :
         Must(plain().Fetch("policy", {.device = device}).Wait()).tensors) {
      const Data bytes = device[1] == 'u' ? Download(tensor.view()) : BytesOf(tensor);
      EXPECT_TRUE(bytes == Halved(Pattern(kSize, 1), name == "wide" ? 512 : 4)) << name;
    }
  }
  owner.Signal();
}

TEST_P(OnGpu, FirstStridedReceiveAndResultEndWhileTheReceiversGpuWaits) {
  UseGpu();
  constexpr size_t kSize = 1 << 20;
  AddPeer(kB, [&] {
    const GpuData source(Pattern(kSize, 1));
    for (int i = 0; i < 2; ++i) ASSERT_OK(Send(Halved(source, 512), kA));
  });
  Start();
  const GpuData out(kSize);
  const HeldStream barrier;
  ASSERT_OK(Recv(Halved(out, 512), kB));
  const Tensor result = Must(plain().Recv("x", {.source = kB, .device = "cuda:0"}).Wait()).tensor;
  barrier.Finish();
  EXPECT_TRUE(Halved(out.Read(), 512) == Halved(Pattern(kSize, 1), 512));
  EXPECT_TRUE(Download(result.view()) == Halved(Pattern(kSize, 1), 512));
}

TEST_P(OnGpu, ReceiverWithoutKernelsTakesAStridedTensorWhileItsGpuWaits) {
  constexpr size_t kSize = 1 << 20;
  AddPeer(kB, [&] { ASSERT_OK(Send(Halved(GpuData(Pattern(kSize, 1)), 512), kA)); });
  Start();
  const GpuData out(kSize / 2);
  const HeldStream barrier;
  ASSERT_OK(Recv(BlocksOf(out, 512).at(0).second, kB));
  barrier.Finish();
  EXPECT_TRUE(out.Read() == Halved(Pattern(kSize, 1), 512));
}

// On this driver, every allocation, mapping and load waits, and holds up all other calls.
TEST_P(OnGpu, DriverThatWaitsHoldsUpNoTransferOfHostMemory) {
  SKIP_UNLESS_SIMULATED();
  constexpr size_t kSize = 1 << 20;
  const Data on_host = Pattern(kLarge, 2);
  PeerProcess& peer = AddPeer(kB, [&] {
    const GpuData source(Pattern(kSize, 1));
    const GpuData out(kSize);
    AwaitTest();
    const Future<void> into_buffer = plain().Send("to buffer", Halved(source, 512), {.to = kA});
    const Future<void> into_result = plain().Send("to result", source.view(), {.to = kA});
    const Future<Message> back = plain().Recv("back", out.view(), {.source = kA});
    EXPECT_OK(into_buffer.Wait());
    EXPECT_OK(into_result.Wait());
    EXPECT_OK(back.Wait());
  });
  Start();
  const GpuData out(kSize);
  const GpuData source(Pattern(kSize, 3), 0, GpuData::kStreamOrdered);
  const Future<Message> to_buffer = plain().Recv("to buffer", Halved(out, 512), {.source = kB});
  const Future<Message> to_result = plain().Recv("to result", {.source = kB, .device = "cuda:0"});
  const Future<void> back = plain().Send("back", source.view(), {.to = kB});
  const HeldStream barrier;
  Simulation()->blocking_calls = 0;
  Simulation()->allocating_waits = true;
  peer.Signal();
  EXPECT_TRUE(Eventually([] { return Simulation()->blocking_calls > 0; }));

  // This worker still moves host memory.
  worker_options_.name = kC;
  worker_options_.gpu.devices.emplace();
  Worker neighbour = Must(Worker::Start(worker_options_));
  Session beside = Must(neighbour.Join("test"));
  const Future<void> sent = beside.Send("host", View(on_host), {.to = kA});
  EXPECT_TRUE(BytesOf(Must(plain().Recv("host", {.source = kC}).Wait()).tensor) == on_host);
  EXPECT_FALSE(to_result.done());

  barrier.Release();
  EXPECT_OK(to_buffer.Wait());
  EXPECT_OK(back.Wait());
  EXPECT_TRUE(Download(Must(to_result.Wait()).tensor.view()) == Pattern(kSize, 1));
}

TEST_P(OnGpu, UnmappingWaitsUntilTheDefaultStreamNoLongerNeedsTransfers) {
  SKIP_UNLESS_CUDA_IPC();
  UseGpu();
  PeerProcess& sender = AddPeer(kB, [&] {
    const GpuData lasting(Pattern(kLarge, 2));
    {
      const GpuData weights(Pattern(kLarge, 1));
      const Publication published =
          Must(plain().Publish("policy", {{"w", weights.view()}}, {.copy = false}));
      AwaitTest();
    }
    ASSERT_OK(Send(lasting.view(), kA));
  });
  Start();
  const GpuData out(kLarge);
  ASSERT_OK(plain().Fetch("policy", {{"w", out.view()}}, {}).Wait());
  const HeldStream idle;
  idle.Finish();
  const HeldStream barrier(0, HeldStream::kDefault);
  sender.Signal();
  ASSERT_OK(plain().Recv("x", out.view(), {.source = kB, .stream = idle.get()}).Wait());
  barrier.Finish();
  EXPECT_TRUE(out.Read() == Pattern(kLarge, 2));
}

TEST_P(OnGpu, WithOneQueueATransferWaitsBehindOtherWorkButEnds) {
  SKIP_UNLESS_SIMULATED();
  Simulation()->has_one_queue = true;
  Start();
  const GpuData source(Pattern(9, 1));
  const GpuData out(9);
  const HeldStream other;
  const Future<void> sent = plain().Send("x", source.view(), {.to = kA});
  const Future<Message> received = plain().Recv("x", out.view(), {.source = kA});
  EXPECT_THAT(received.Wait(kAWhile), Fails(kDeadlineExceeded));
  other.Release();
  ASSERT_OK(received.Wait());
  EXPECT_EQ(out.Read(), Pattern(9, 1));
}

}  // namespace
}  // namespace tensorferry
