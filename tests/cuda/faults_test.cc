// Wrong pointers, reused addresses, and GPUs that are slow, full or broken.

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

class Reuse : public OnGpu {
 protected:
  // Frees and allocates both ends' memory between transfers.
  int CountStaleTransfers(bool sabotage) {
    constexpr int kRounds = 4;
    constexpr size_t kSize = 1 << 20;
    if (sabotage) Simulation()->repeats_buffer_ids = true;
    AddPeer(kB, [&] {
      for (int i = 0; i < kRounds; ++i) ASSERT_OK(Send(GpuData(Pattern(kSize, i)).view(), kA));
    });
    Start();
    int stale = 0;
    for (int i = 0; i < kRounds; ++i) {
      const GpuData out(kSize);
      EXPECT_OK(Recv(out.view(), kB));
      stale += out.Read() == Pattern(kSize, i) ? 0 : 1;
    }
    return stale;
  }
};

INSTANTIATE_TEST_SUITE_P(Over, Reuse, testing::ValuesIn(Modes()),
                         testing::PrintToStringParamName());

TEST_P(Reuse, AddressThatIsAllocatedAgainIsNeverStale) { EXPECT_EQ(CountStaleTransfers(false), 0); }

TEST_P(Reuse, WithoutBufferIdsTheSimulatedDriverGivesWrongBytes) {
  SKIP_UNLESS_SIMULATED();
  SKIP_IF_STAGED();
  EXPECT_GT(CountStaleTransfers(true), 0);
}

TEST(SimulatedDriverDeathTest, CatchesAWrongContextAndTheCpuTouchingDeviceMemory) {
  SKIP_UNLESS_SIMULATED();
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const GpuData on_first(8, 0);
  const HeldStream of_second(1);
  EXPECT_DEATH(of_second.QueueCopy(on_first.view(), on_first.view()), "current context");
  const CurrentGpu current(0);
  EXPECT_DEATH(CALL_CUDA(cuStreamSynchronize, of_second.get()), "current context");
  EXPECT_DEATH(*static_cast<volatile uint8_t*>(on_first.data()) = 1, "");
}

TEST_P(OnGpu, ViewThatIsNotWhereItSaysIsRefused) {
  Start();
  const GpuData tensor(100);
  Data on_host(100);
  const auto expect_refusal = [&](const TensorView& view, absl::StatusCode code,
                                  const char* words) {
    EXPECT_THAT(Send(view, kA), Fails(code, words));
    EXPECT_THAT(Recv(view, kA), Fails(code, words));
  };
  expect_refusal(tensor.OnGpu(View(on_host)), kInvalidArgument, "on no GPU");
  expect_refusal({tensor.data(), {100}}, kInvalidArgument, "its data is on /device:GPU:0");
  expect_refusal(tensor.OnGpu({tensor.data(), {1 << 30}}), kInvalidArgument, "past the end");
  TensorView elsewhere = tensor.view();
  elsewhere.device.index = 99;
  expect_refusal(elsewhere, kNotFound, "GPU:99");
  elsewhere.device.index = 1;
  if (SecondGpu() == 1) expect_refusal(elsewhere, kInvalidArgument, "its data is on /device:GPU:0");
}

TEST_P(OnGpu, WorkerHasOnlyTheGpusItAsksFor) {
  Start();
  const GpuData tensor(9);
  worker_options_.name = kB;
  worker_options_.gpu.devices = {99};
  EXPECT_THAT(Worker::Start(worker_options_), Fails(kNotFound, "no GPU 99"));
  worker_options_.gpu.devices->clear();
  Worker without = Must(Worker::Start(worker_options_));
  Session other = Must(without.Join("test"));
  EXPECT_THAT(other.Send("x", tensor.view(), {.to = kA}).Wait(), Fails(kNotFound, "without GPUs"));
  EXPECT_EQ(Must(other.PathTo(kA)).gpu, GpuPath::kNone);
  const Data data = Pattern(kLarge, 1);
  const Future<void> sent = session().Send("x", View(data), {.to = kB});
  EXPECT_TRUE(BytesOf(Must(other.Recv("x", {.source = kA}).Wait()).tensor) == data);
}

TEST_P(OnGpu, FullGpuFailsTheReceiveAndKeepsTheMessage) {
  SKIP_UNLESS_SIMULATED();
  AddPeer(kB, [&] {
    for (size_t size : {kLarge, kLarge / 2}) ASSERT_OK(SendPattern("x", size, 1, {.to = kA}));
  });
  Start();
  Simulation()->capacity = kLarge / 2;
  EXPECT_THAT(session().Recv("x", {.source = kB}).Wait(), Fails(kResourceExhausted, "GPU:1"));
  Simulation()->capacity = kLarge * 5 / 4;
  ExpectPattern("x", kLarge, 1, {.source = kB});
  ExpectPattern("x", kLarge / 2, 1, {.source = kB});  // In the room that the first one leaves.
}

TEST_P(OnGpu, FaultOnEitherGpuIsAnErrorAndTheLinkSurvives) {
  SKIP_UNLESS_SIMULATED();
  const Data data = Pattern(kLarge, 1);
  AddPeer(kB, [&] {
    Simulation()->faulted = true;
    EXPECT_THAT(SendPattern("x", kLarge, 2, {.to = kA}), Fails(kInternal, "CUDA error 700"));
    for (int i = 0; i < 2; ++i) EXPECT_OK(Send(View(data), kA));
  });
  Start();
  Data on_host(kLarge);
  ASSERT_OK(Recv(View(on_host), kB));
  EXPECT_TRUE(on_host == data);
  Simulation()->faulted = true;
  EXPECT_THAT(Recv(GpuData(kLarge).view(), kB), Fails(kInternal, "CUDA error 700"));
  EXPECT_OK(Recv(View(on_host), kB));
}

TEST_P(OnGpu, StalledGpuHoldsBackItsSenderAndNothingElse) {
  SKIP_UNLESS_SIMULATED();
  if (ExpectedPath() == GpuPath::kGpuDirect)
    GTEST_SKIP() << "the card writes without the GPU's help";
  const size_t size = (IsEmulated() ? 48 : 160) << 20;
  const Data other = Pattern(kLarge, 2);
  PeerProcess& sender = AddPeer(kB, [&] {
    const Data data = Pattern(size, 1);
    const Future<void> sent = plain().Send("x", View(data), {.to = kA});
    AwaitTest();
    // Offers that are being read hold up the link's other offers.
    if (GetParam().transport != Transport::kRdma) ASSERT_OK(Send(View(other), kA, "to host"));
    EXPECT_THAT(sent.Wait(absl::Milliseconds(200)), Fails(kDeadlineExceeded));
    SignalTest();
    EXPECT_OK(sent.Wait());
  });
  Start();
  const GpuData out(size);
  Data on_host(kLarge);
  Simulation()->stalled = true;
  const Future<Message> received = plain().Recv("x", out.view(), {.source = kB});
  const Future<Message> beside = plain().Recv("to host", View(on_host), {.source = kB});
  EXPECT_TRUE(Eventually([] { return Simulation()->pinned_bytes >= 16 << 20; }));
  sender.Signal();
  sender.Await();
  EXPECT_LE(Simulation()->pinned_bytes, 64 << 20);
  Simulation()->stalled = false;
  ASSERT_OK(received.Wait());
  EXPECT_TRUE(out.Read() == Pattern(size, 1));
}

TEST_P(OnGpu, SendCancelledWhileThePeersGpuIsBusyLeavesTheLinkUp) {
  SKIP_UNLESS_SIMULATED();
  if (ExpectedPath() != GpuPath::kCudaIpc)
    GTEST_SKIP() << "only there does its GPU read our memory";
  PeerProcess& receiver = AddPeer(kB, [&] {
    const GpuData out(kLarge);
    Simulation()->stalled = true;
    const Future<Message> received = plain().Recv("x", out.view(), {.source = kA});
    EXPECT_TRUE(Eventually([] { return Simulation()->copies > 0; }));
    SignalTest();
    AwaitTest();
    Simulation()->stalled = false;
    EXPECT_THAT(received.Wait(), Fails(kAborted));
  });
  Start();
  const GpuData tensor(kLarge);
  const Future<void> sent = plain().Send("x", tensor.view(), {.to = kB});
  const Future<Message> bystander = plain().Recv("y", {.source = kB});
  receiver.Await();
  sent.Cancel();
  EXPECT_THAT(sent.Wait(absl::Milliseconds(1500)), Fails(kDeadlineExceeded));
  receiver.Signal();
  EXPECT_THAT(sent.Wait(), Fails(kCancelled));
  EXPECT_FALSE(bystander.done());
}

TEST_P(OnGpu, CancelledTransferIsDoneOnlyOnceTheGpuHasLetGo) {
  SKIP_UNLESS_SIMULATED();
  Start();
  const Data data = Pattern(kLarge, 1);
  Data on_host(kLarge);
  const GpuData tensor(data);
  const auto expect_late_end = [](const auto& future, int64_t copies_before) {
    EXPECT_TRUE(Eventually([&] { return Simulation()->copies > copies_before; }));
    future.Cancel();
    EXPECT_THAT(future.Wait(absl::Milliseconds(50)), Fails(kDeadlineExceeded));
    Simulation()->stalled = false;
    EXPECT_TRUE(Eventually([&] { return future.done(); }));
  };
  for (const bool gpu_is_read : {true, false}) {
    const int64_t copies = Simulation()->copies;
    Simulation()->stalled = true;
    const int64_t step = gpu_is_read ? 1 : 2;
    const Future<void> sent =
        plain().Send("x", gpu_is_read ? tensor.view() : View(data), {.to = kA, .step = step});
    const Future<Message> received = plain().Recv("x", gpu_is_read ? View(on_host) : tensor.view(),
                                                  {.source = kA, .step = step});
    gpu_is_read ? expect_late_end(sent, copies) : expect_late_end(received, copies);
  }
}

}  // namespace
}  // namespace tensorferry
