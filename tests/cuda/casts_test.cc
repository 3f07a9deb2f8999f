// A GPU casts to the same bits as the host.

#include "tests/cuda/on_gpu.h"

namespace tensorferry {
namespace {

TEST_P(OnGpu, FetchCastsEveryFloatAsTheHostDoes) {
  if (IsEmulated()) GTEST_SKIP() << "it moves more than the emulator can in good time";
  constexpr int64_t kCount = 5003;
  const std::array floats = {DType::kFloat16,        DType::kBFloat16,       DType::kFloat32,
                             DType::kFloat8E4M3FN,   DType::kFloat8E4M3FNUZ, DType::kFloat8E5M2,
                             DType::kFloat8E5M2FNUZ, DType::kFloat8E8M0FNU};
  Start();
  const Data noise = Pattern(kCount * sizeof(float), 1);
  ShardGroup published;
  for (const DType from : floats) {
    published.push_back({std::string(NameOf(from)), TensorView(noise.data(), from, {kCount})});
  }
  const Publication publication = Must(plain().Publish("policy", published));
  for (const DType from : floats) {
    const std::string name(NameOf(from));
    for (const DType to : floats) {
      Data on_host(kCount * SizeOf(to));
      const GpuData on_gpu(on_host.size());
      const ShardGroup out = {{name, TensorView(on_host.data(), to, {kCount})},
                              {name, on_gpu.OnGpu({on_gpu.data(), to, {kCount}})}};
      ASSERT_OK(plain().Fetch("policy", out, {.cast = true}).Wait());
      EXPECT_TRUE(on_gpu.Read() == on_host) << name << " to " << NameOf(to);
    }
  }
}

}  // namespace
}  // namespace tensorferry
