// Results that the library allocates on a GPU, and that callers drop whenever they like.

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

class Results : public OnGpu {
 protected:
  // More than the library lets gather before it recycles what was dropped.
  static constexpr int kMany = 1100;
  static constexpr size_t kSize = 1000;

  // Received from this worker itself: `count` tensors of Pattern(kSize, seed).
  std::vector<Tensor> Receive(int count, int seed) {
    const Data data = Pattern(kSize, seed);
    TensorGroup group;
    for (int i = 0; i < count; ++i) group.emplace_back(absl::StrCat(i), View(data));
    const Future<void> sent = plain().Send("x", group, {.to = kA});
    std::vector<Tensor> results;
    for (auto& [name, tensor] :
         Must(plain().Recv("x", {.source = kA, .device = "cuda:0"}).Wait()).group) {
      results.push_back(std::move(tensor));
    }
    EXPECT_OK(sent.Wait());
    return results;
  }

  bool EventuallyReuses(const std::set<const void*>& blocks) {
    std::vector<std::vector<Tensor>> kept;
    return Eventually([&] { return blocks.contains(kept.emplace_back(Receive(1, 9))[0].data()); });
  }

  static std::set<const void*> BlocksIn(const std::vector<Tensor>& tensors) {
    std::set<const void*> blocks;
    for (const Tensor& tensor : tensors) blocks.insert(tensor.data());
    return blocks;
  }
};

INSTANTIATE_TEST_SUITE_P(Over, Results, testing::Values(Modes()[0]),
                         testing::PrintToStringParamName());

TEST_P(Results, AreReusedOnlyAfterTheWorkThatReadsThemOnAnyStream) {
  if (Simulation() != nullptr) {
    Simulation()->has_context_events = false;
    Simulation()->waits_hold_the_lock = false;  // So that a receive could overwrite it.
  }
  UseGpu();
  Start();
  const GpuData saved(kSize);
  std::vector<Tensor> dropped = Receive(kMany, 1);
  const std::set<const void*> blocks = BlocksIn(dropped);
  const HeldStream stream;
  stream.QueueCopy(dropped[kMany / 2].view(), saved.view());
  dropped.clear();
  auto next = std::async([&] { return Receive(kMany, 2); });
  next.wait_for(std::chrono::milliseconds(500));
  stream.Finish();
  EXPECT_TRUE(saved.Read() == Pattern(kSize, 1));
  const std::vector<Tensor> second = next.get();
  EXPECT_TRUE(Download(second[0].view()) == Pattern(kSize, 2));
  EXPECT_TRUE(BlocksIn(second).contains(*blocks.begin()) || EventuallyReuses(blocks));
}

TEST_P(Results, CanBeDroppedAndReceivedDuringACapture) {
  UseGpu();
  Start();
  std::vector<Tensor> dropped = Receive(kMany, 1);
  const std::set<const void*> blocks = BlocksIn(dropped);
  const Capture capture;
  dropped.clear();
  EXPECT_TRUE(EventuallyReuses(blocks));
  EXPECT_TRUE(capture.End());
}

TEST_P(Results, SendOnACapturingStreamIsRefusedAndLeavesItValid) {
  Start();
  const GpuData tensor(9);
  const Capture capture;
  EXPECT_THAT(plain().Send("x", tensor.view(), {.to = kA, .stream = capture.stream()}).Wait(),
              Fails(kInvalidArgument, "capturing"));
  EXPECT_TRUE(capture.End());
}

TEST_P(Results, MessageThatDoesNotFitIsKeptThoughALaterOneHasPassedIt) {
  SKIP_UNLESS_SIMULATED();
  Start();
  const Data first = Pattern(kLarge, 1);
  const Data second = Pattern(9, 2);
  Simulation()->capacity = kLarge / 2;
  const Future<void> sent = plain().Send("x", View(first), {.to = kA});
  ASSERT_OK(Send(View(second), kA));
  const HeldStream stream;
  Simulation()->allocating_waits = true;
  const Future<Message> refused = plain().Recv("x", {.source = kA, .device = "cuda:0"});
  EXPECT_TRUE(BytesOf(Must(plain().Recv("x", {.source = kA}).Wait()).tensor) == second);
  stream.Release();
  EXPECT_THAT(refused.Wait(), Fails(kResourceExhausted));
  EXPECT_TRUE(BytesOf(Must(plain().Recv("x", {.source = kA}).Wait()).tensor) == first);
}

}  // namespace
}  // namespace tensorferry
