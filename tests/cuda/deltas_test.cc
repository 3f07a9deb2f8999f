// Deltas that are found, applied and checked in GPU memory.

#include "tests/cuda/on_gpu.h"
#include "tests/support/sparse_changes.h"

namespace tensorferry {
namespace {

constexpr int64_t kDeltaSide = 384;
constexpr size_t kDeltaBytes = kDeltaSide * kDeltaSide * 2;

// Of kDeltaBytes, which is four blocks and a half.
TensorView MatrixAt(void* data, DType dtype) {
  return {data, dtype, {kDeltaSide, 2 * kDeltaSide / static_cast<int64_t>(SizeOf(dtype))}};
}

Fetched PrefetchAndApply(Session& session, const ShardGroup& out, const PrefetchOptions& options) {
  return Must(Must(session.Prefetch("policy", out, options).Wait()).Apply());
}

TEST_P(OnGpu, DeltaOfEveryElementSizeIsFoundAndAppliedOnAnyDevice) {
  if (IsEmulated()) GTEST_SKIP() << "it moves more than the emulator can in good time";
  Start();
  const GpuData weights(kDeltaBytes);
  int64_t number = 0;
  for (const DType dtype :
       {DType::kUInt8, DType::kBFloat16, DType::kFloat32, DType::kInt64, DType::kComplex128}) {
    const GpuData on_gpu(kDeltaBytes);
    Data on_host(kDeltaBytes);
    // Alike in both, so that the two can be compared.
    const auto transposed = [&](void* data) {
      TensorView view = MatrixAt(data, dtype);
      view.strides = {1, kDeltaSide};
      return view;
    };
    std::vector<Publication> published;
    for (int version = 0; version <= 1; ++version) {
      weights.Write(SparseVersion(kDeltaBytes, version).data());
      published.push_back(
          Must(plain().Publish("policy", {{"w", weights.OnGpu(MatrixAt(weights.data(), dtype))}},
                               {.version = ++number, .device = "cuda:0"})));
      const Fetched got =
          PrefetchAndApply(plain(), {{"w", on_gpu.OnGpu(transposed(on_gpu.data()))}}, {});
      if (version > 0) EXPECT_LT(got.bytes_received, kDeltaBytes / 20) << NameOf(dtype);
      ASSERT_OK(
          plain().Fetch("policy", {{"w", transposed(on_host.data())}}, {.delta = false}).Wait());
      ASSERT_TRUE(on_gpu.Read() == on_host) << NameOf(dtype) << " " << version;
    }
  }
}

TEST_P(OnGpu, DeltaFromAGpuSnapshotIsCastAndADenseChangeGoesWhole) {
  if (IsEmulated()) GTEST_SKIP() << "it moves more than the emulator can in good time";
  Start();
  const GpuData weights(kDeltaBytes);
  const GpuData out(2 * kDeltaBytes);
  Data expected(out.size());
  const auto as_float = [](void* data) {
    return TensorView(data, DType::kFloat32, {kDeltaSide, kDeltaSide});
  };
  std::vector<Publication> published;
  for (int version = 0; version <= 2; ++version) {
    weights.Write(
        (version < 2 ? SparseVersion(kDeltaBytes, version) : Pattern(kDeltaBytes, 9)).data());
    published.push_back(Must(plain().Publish(
        "policy", {{"w", weights.OnGpu(MatrixAt(weights.data(), DType::kBFloat16))}},
        {.version = version, .device = "cuda:0"})));
    const Fetched got =
        PrefetchAndApply(plain(), {{"w", out.OnGpu(as_float(out.data()))}}, {.cast = true});
    EXPECT_EQ(got.bytes_received < kDeltaBytes / 20, version == 1) << got.bytes_received;
    ASSERT_OK(
        plain()
            .Fetch("policy", {{"w", as_float(expected.data())}}, {.cast = true, .delta = false})
            .Wait());
    ASSERT_TRUE(out.Read() == expected) << version;
  }
}

TEST_P(OnGpu, FetchIntoGpuMemoryRepairsOnlyTheBlockThatWasChanged) {
  if (GetParam().transport != Transport::kTcp) GTEST_SKIP() << "only TCP is sure to take deltas";
  AddPeer(kB, [&] {
    for (int version = 0; version <= 1; ++version) {
      const GpuData weights(SparseVersion(kDeltaBytes, version));
      const Publication published =
          Must(plain().Publish("policy", {{"w", weights.view()}}, {.version = version}));
      EXPECT_OK(published.WaitFetched(1));
      published.Retire();
    }
  });
  Start();
  const GpuData out(kDeltaBytes);
  ASSERT_OK(plain().Fetch("policy", {{"w", out.view()}}, {.version = 0}).Wait());
  Data changed = out.Read();
  changed[100'000] ^= 1;
  out.Write(changed.data());
  const Fetched got = Must(plain().Fetch("policy", {{"w", out.view()}}, {.version = 1}).Wait());
  EXPECT_EQ(got.bytes_received / (64 << 10), 1);
  EXPECT_TRUE(out.Read() == SparseVersion(kDeltaBytes, 1));
}

TEST_P(OnGpu, ApplyChecksAfterTheWorkOnItsStream) {
  UseGpu();
  Start();
  Data weights = SparseVersion(kDeltaBytes, 0);
  const Publication published = Must(plain().Publish("policy", {{"w", View(weights)}}));
  const GpuData out(Pattern(kDeltaBytes, 2));
  const GpuData other(Pattern(kDeltaBytes, 3));
  const Update update = Must(plain().Prefetch("policy", {{"w", out.view()}}).Wait());
  const HeldStream stream;
  stream.QueueCopy(other.view(), out.view());
  EXPECT_THAT(update.Apply(stream.get(), {kAWhile}), Fails(kDeadlineExceeded, "stream"));
  stream.Release();
  EXPECT_THAT(update.Apply(stream.get()), Fails(kFailedPrecondition, "\"w\" has changed"));
  EXPECT_TRUE(out.Read() == Pattern(kDeltaBytes, 3));
}

}  // namespace
}  // namespace tensorferry
