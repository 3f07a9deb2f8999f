// Transfers take their place among the caller's GPU work.

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

class Producer : public OnGpu {
 protected:
  // Whether a send delivers what its stream had yet to write.
  bool SendWaitsForItsStream(bool sabotage) {
    AddPeer(kB, [&] {
      if (sabotage) Simulation()->ignores_earlier_work = true;
      const GpuData result(Pattern(kLarge, 1));
      const GpuData tensor(Pattern(kLarge, 2));
      const GpuData other(Pattern(kLarge, 3));
      const HeldStream stream;
      stream.QueueCopy(result.view(), tensor.view());
      const Future<void> sent =
          plain().Send("x", tensor.view(), {.to = kA, .stream = stream.get()});
      ASSERT_OK(Send(other.view(), kA, "overtakes"));
      if (!sabotage) {
        EXPECT_THAT(sent.Wait(kAWhile), Fails(kDeadlineExceeded));
        stream.Release();
      }
      EXPECT_OK(sent.Wait());
    });
    Start();
    const GpuData out(kLarge);
    const Future<Message> received = plain().Recv("x", out.view(), {.source = kB});
    ExpectPattern("overtakes", kLarge, 3, {.source = kB});
    EXPECT_OK(received.Wait());
    return out.Read() == Pattern(kLarge, 1);
  }
};

INSTANTIATE_TEST_SUITE_P(Over, Producer, testing::ValuesIn(Modes()),
                         testing::PrintToStringParamName());

TEST_P(Producer, NothingIsReadWhileItsStreamIsRunning) {
  EXPECT_TRUE(SendWaitsForItsStream(false));
}

TEST_P(Producer, WithoutTheWaitTheSimulatedDriverGivesWrongBytes) {
  SKIP_UNLESS_SIMULATED();
  EXPECT_FALSE(SendWaitsForItsStream(true));
}

TEST_P(OnGpu, NothingIsWrittenWhileTheStreamStillReadsTheDestination) {
  const std::vector<size_t> sizes = {9, kLarge};
  AddPeer(kB, [&] {
    for (size_t size : sizes) {
      const Data data = Pattern(size, 1);
      ASSERT_OK(Send(View(data), kA));
    }
  });
  Start();
  for (size_t size : sizes) {
    const GpuData out(Pattern(size, 2));
    const GpuData saved(size);
    const HeldStream stream;
    stream.QueueCopy(out.view(), saved.view());
    // One that gives up before its turn consumes nothing.
    EXPECT_TRUE(Eventually([&] {
      const auto result =
          plain()
              .Recv("x", out.view(), {.source = kB, .timeout = kAWhile, .stream = stream.get()})
              .Wait();
      return testing::Value(result, Fails(kDeadlineExceeded, "its stream"));
    }));
    const Future<Message> received =
        plain().Recv("x", out.view(), {.source = kB, .stream = stream.get()});
    stream.Release();
    ASSERT_OK(received.Wait());
    EXPECT_TRUE(saved.Read() == Pattern(size, 2));
    EXPECT_TRUE(out.Read() == Pattern(size, 1));
  }
}

TEST_P(OnGpu, SendThatWaitsForItsStreamTimesOutAndSaysWhy) {
  AddPeer(kB, [&] { ExpectPattern("x", 9, 2, {.source = kA}); });
  Start();
  const GpuData tensor(Pattern(9, 1));
  const Data on_host = Pattern(9, 1);
  {
    const HeldStream stream;
    for (const TensorView& view : {tensor.view(), View(on_host)}) {
      EXPECT_TRUE(Eventually([&] {
        return testing::Value(
            plain()
                .Send("x", view, {.to = kB, .timeout = 3 * kAWhile, .stream = stream.get()})
                .Wait(),
            Fails(kDeadlineExceeded, "its stream", "not delivered"));
      }));
    }
  }
  EXPECT_OK(SendPattern("x", 9, 2, {.to = kB}));
}

TEST_P(OnGpu, EagerMessageReachesTheGpuAfterItsSenderHasDied) {
  PeerProcess& sender = AddPeer(kB, [&] {
    const Data data = Pattern(9, 1);
    ASSERT_OK(Send(View(data), kA));
    SignalTest();
  });
  Start();
  sender.Await();
  const GpuData out(9);
  const HeldStream stream;
  const Future<Message> received =
      plain().Recv("x", out.view(), {.source = kB, .stream = stream.get()});
  const Future<Message> notice = plain().Recv("other", {.source = kB});
  sender.Kill();
  EXPECT_THAT(notice.Wait(), Fails(kUnavailable));
  stream.Release();
  ASSERT_OK(received.Wait());
  EXPECT_EQ(out.Read(), Pattern(9, 1));
}

TEST_P(OnGpu, EagerMessageWhoseReceiveWasOvertakenAndCancelledIsKept) {
  AddPeer(kB, [&] {
    for (const Data& data : {Pattern(9, 1), Pattern(9, 2)}) ASSERT_OK(Send(View(data), kA));
  });
  Start();
  const GpuData out(9);
  Data on_host(9);
  const HeldStream stream;
  const Future<Message> first =
      plain().Recv("x", out.view(), {.source = kB, .stream = stream.get()});
  ASSERT_OK(Recv(View(on_host), kB));
  EXPECT_EQ(on_host, Pattern(9, 2));
  first.Cancel();
  ASSERT_OK(Recv(View(on_host), kB));
  EXPECT_EQ(on_host, Pattern(9, 1));
}

}  // namespace
}  // namespace tensorferry
