// Graphs whose nodes, feeds and fetches are on GPUs.

#include <array>

#include "tests/cuda/on_gpu.h"
#include "tests/support/ops.h"

namespace tensorferry {
namespace {

// The Python tests hold the host's results against NumPy's.
TEST_P(OnGpu, BuiltInOpsGiveWhatTheyGiveOnTheHost) {
  if (GetParam().transport != Transport::kShm) GTEST_SKIP() << "kernels do not depend on the link";
  AddPeer(kB, [] {});
  Start();
  Graph graph;
  const Data zeros(4096);
  Data bytes = Pattern(size_t{3} * 70 * 8, 1);
  for (uint8_t& byte : bytes) byte &= 0xbb;  // No NaN, whose bits a GPU may change.
  std::array<std::vector<std::string>, 2> fetches;
  for (int on_gpu : {0, 1}) {
    const NodeOptions at{.device = absl::StrCat(kB, on_gpu != 0 ? "/gpu:0" : "/cpu:0")};
    std::vector<std::string>& results = fetches[on_gpu];
    results.push_back(graph.Constant(View(zeros), at));
    for (const DType dtype : EveryDType()) {
      if (dtype > DType::kFloat64) break;
      const void* data = bytes.data();
      const std::string x = graph.Constant({data, dtype, {3, 70}}, at);
      const std::string cut = graph.Slice(x, 1, 5, -2, at);
      const std::string set = graph.Assign(graph.Variable(dtype, {3, 63}, at), cut);
      results.push_back(graph.Concat({set, x, graph.Slice(x, 1, 0, 0, at)}, 1, at));
      results.push_back(graph.Add(graph.Add(x, x, at), graph.Constant({data, dtype, {}}, at), at));
      for (int to = 0; to <= static_cast<int>(DType::kFloat64); ++to) {
        results.push_back(graph.Cast(x, static_cast<DType>(to), at));
      }
    }
  }
  ASSERT_OK(plain().Extend(graph));
  const Fetches expected = Must(plain().Run({}, fetches[0]));
  const Fetches got = Must(plain().Run({}, fetches[1]));
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(BytesOf(got[i]) == BytesOf(expected[i])) << fetches[1][i];
  }
}

TEST_P(OnGpu, StepWaitsForItsStreamAndPassesThroughOpsOnEveryDevice) {
  Op op = Relay("on_gpu", [](OpContext& context) {
    EXPECT_EQ(context.device().type, DeviceType::kGpu);
    EXPECT_EQ(context.inputs()[0].view().device, context.device());
    return absl::OkStatus();
  });
  op.on_host = false;
  op.on_gpu = true;
  worker_options_.ops = {op};
  AddPeer(kB, [] {});
  Start();
  const Data pattern = Pattern(100'000, 1);
  const std::string b = kB;
  Graph graph;
  const std::string x = graph.Placeholder(DType::kUInt8);
  const std::string first = graph.Node("on_gpu", {x}, {}, {.device = b});
  const std::string on_host = graph.Identity(first, {.device = b + "/cpu"});
  const std::string v = graph.Variable(DType::kUInt8, {std::ssize(pattern)},
                                       {.device = absl::StrCat(b, "/gpu:", SecondGpu())});
  const Data zeros(pattern.size());
  const std::string set = graph.Assign(v, graph.Constant(View(zeros)));
  const std::string y = graph.Identity(graph.AssignAdd(v, on_host, {.after = {set}}),
                                       {.device = std::string(kA) + "/gpu:0", .after = {first}});
  ASSERT_OK(plain().Extend(graph));
  const Callable callable = Must(plain().MakeCallable({{x}, {y}}));

  const GpuData source(pattern);
  const GpuData fed(zeros);
  const GpuData out(zeros);
  const Tensor allocated = Must(callable.Run({source.view()}, {.device = "cuda:0"}).Wait())[0];
  EXPECT_TRUE(Download(allocated.view()) == pattern);

  const HeldStream stream;
  stream.QueueCopy(source.view(), fed.view());
  const Future<Fetches> step =
      callable.Run({fed.view()}, {.out = {out.view()}, .stream = stream.get()});
  EXPECT_THAT(step.Wait(absl::Milliseconds(100)), Fails(kDeadlineExceeded));
  stream.Release();
  ASSERT_OK(step.Wait());
  EXPECT_TRUE(out.Read() == pattern);
}

}  // namespace
}  // namespace tensorferry
