// Broadcasts whose roots and relays hold the message in GPU memory.

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

TEST_P(OnGpu, BroadcastWaitsForItsStreamAndIsRelayedFromGpuMemory) {
  constexpr int64_t kRows = 771;
  constexpr int64_t kColumns = 1031;
  constexpr size_t kBytes = 4 * kRows * kColumns;
  const auto matrix = [](void* data, Dims strides = {}) {
    return TensorView(data, DType::kFloat32, {kRows, kColumns}, std::move(strides));
  };
  AddPeer(kB, [&] {
    const GpuData out(kBytes);
    const Future<Message> received =
        plain().Recv("x", out.OnGpu(matrix(out.data(), {1, kRows})), {.source = kA});
    Sync(kA);
    ASSERT_OK(received.Wait());
    const Data sent = Pattern(kBytes, 1);
    const Data got = out.Read();
    for (int64_t i = 0; i < kRows * kColumns; ++i)
      ASSERT_EQ(std::memcmp(&sent[4 * i], &got[4 * (i % kColumns * kRows + i / kColumns)], 4), 0);
  });
  for (const char* name : {kC, "c/1"}) {
    AddPeer(name, [&] {
      const Future<Message> received = plain().Recv("x", {.source = kA, .device = "cuda:0"});
      Sync(kA);
      EXPECT_TRUE(Download(Must(received.Wait()).tensor.view()) == Pattern(kBytes, 1));
    });
  }
  Start();
  for (const char* name : {kB, kC, "c/1"}) Sync(name);
  const GpuData result(Pattern(kBytes, 1));
  const GpuData tensor(Pattern(kBytes, 2));
  const HeldStream stream;
  stream.QueueCopy(result.view(), tensor.view());
  const Future<void> sent =
      plain().Broadcast("x", tensor.OnGpu(matrix(tensor.data())), {.stream = stream.get()});
  EXPECT_THAT(sent.Wait(kAWhile), Fails(kDeadlineExceeded));
  stream.Release();
  EXPECT_OK(sent.Wait());
}

}  // namespace
}  // namespace tensorferry
