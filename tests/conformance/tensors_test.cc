// Every kind of tensor arrives as it was sent.

#include <sys/mman.h>

#include "tests/conformance/harness.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;

TEST_P(Conformance, UsesAndReportsTheTransportAskedFor) {
  AddPeer(kB, [] {});
  Start();
  ASSERT_OK_AND_ASSIGN(const Path path, session().PathTo("b/0"));
  EXPECT_EQ(path.transport, GetParam().transport);
  EXPECT_EQ(path.fallback_reason.empty(), path.transport == Transport::kShm);
  EXPECT_EQ(path.interface.empty(), path.transport == Transport::kShm);
  EXPECT_EQ(path.interface == "lo", path.transport == Transport::kTcp);
  EXPECT_EQ(path.encrypted, GetParam().encrypted);
}

TEST_P(Conformance, SizesAroundEveryThreshold) {
  std::vector<size_t> sizes = {0, 1, 7, 200, kLarge};
  for (size_t power = 1 << 11; power <= 1 << 20; power *= 2) {
    for (size_t size : {power - 256, power - 1, power, power + 1}) sizes.push_back(size);
  }
  AddPeer(kB, [&] {
    for (size_t size : sizes) {
      ASSERT_OK(SendPattern("allocated", size, size, {.to = kA}));
      ASSERT_OK(SendPattern("given", size, size + 1, {.to = kA}));
    }
  });
  Start();
  for (size_t size : sizes) {
    ExpectPattern("allocated", size, size, {.source = kB});
    Data out(size);
    ASSERT_OK(session().Recv("given", View(out), {.source = kB}).Wait());
    EXPECT_TRUE(out == Pattern(size, size + 1)) << size;
  }
}

TEST_P(Conformance, EveryDTypeAsMatrixScalarAndEmpty) {
  const std::vector<Dims> shapes = {{3, 5}, {}, {0}, {4, 0, 2}};
  const Data data = Pattern(1024, 1);
  AddPeer(kB, [&] {
    for (DType dtype : EveryDType()) {
      for (const Dims& shape : shapes) {
        ASSERT_OK(session().Send("x", TensorView(data.data(), dtype, shape), {.to = kA}).Wait());
      }
    }
  });
  Start();
  ASSERT_EQ(EveryDType().size(), 24);
  for (DType dtype : EveryDType()) {
    for (const Dims& shape : shapes) {
      ASSERT_OK_AND_ASSIGN(const Message message, session().Recv("x", {.source = kB}).Wait());
      EXPECT_EQ(message.tensor.dtype(), dtype);
      EXPECT_EQ(message.tensor.shape(), shape);
      EXPECT_EQ(BytesOf(message.tensor),
                Pattern(TensorView(data.data(), dtype, shape).byte_size(), 1));
    }
  }
}

TEST_P(Conformance, StridedViewsOnBothSidesLeaveTheGapsAlone) {
  const std::vector<Dims> shapes = {{7}, {3, 4, 5}, {301, 257}, {5, 20'011}, {2, 3, 1, 97, 41}};
  const auto for_each_case = [&](const auto& use) {
    std::mt19937 random(1);
    for (DType dtype : {DType::kUInt8, DType::kBFloat16, DType::kFloat32, DType::kComplex128}) {
      for (const Dims& shape : shapes) {
        const RandomLayout source(random, dtype, shape);
        const RandomLayout destination(random, dtype, shape);
        use(source, destination);
      }
    }
  };
  AddPeer(kB, [&] {
    for_each_case([&](const RandomLayout& source, const RandomLayout&) {
      ASSERT_OK(session().Send("x", source.view, {.to = kA}).Wait());
    });
  });
  Start();
  for_each_case([&](const RandomLayout& source, const RandomLayout& destination) {
    const Data expected = destination.MemoryAfterScatter(source.Gather());
    ASSERT_OK(session().Recv("x", destination.view, {.source = kB}).Wait());
    EXPECT_TRUE(destination.memory == expected);
  });
}

TEST_P(Conformance, RowsOfATensorThatIsTooLargeToCacheLeaveTheGapsAlone) {
  if (IsEmulated()) GTEST_SKIP() << "it takes long in the guest, and copies as on any other link";
  constexpr int64_t kRows = 6000;
  constexpr int64_t kRow = 3001;
  const Data source = Pattern(kRows * (kRow + 5), 1);
  AddPeer(kB, [&] {
    const TensorView rows(source.data(), {kRows, kRow}, {kRow + 5, 1});
    ASSERT_OK(session().Send("x", rows, {.to = kA}).Wait());
  });
  Start();
  Data out(kRows * (kRow + 2));
  Data expected = out;
  for (int64_t row = 0; row < kRows; ++row)
    std::copy_n(&source[row * (kRow + 5)], kRow, &expected[row * (kRow + 2)]);
  const TensorView rows(out.data(), {kRows, kRow}, {kRow + 2, 1});
  ASSERT_OK(session().Recv("x", rows, {.source = kB}).Wait());
  EXPECT_TRUE(out == expected);
}

TEST_P(Conformance, GroupKeepsNamesOrderAndMetadata) {
  const std::string meta("layer\0\xff", 7);
  const Data weight = Pattern(kLarge, 1);
  const float scale = 0.5;
  AddPeer(kB, [&] {
    const TensorGroup group = {{"weight", View(weight)},
                               {"none", TensorView(&scale, {0})},
                               {"scale", TensorView(&scale, {})}};
    for (int i = 0; i < 2; ++i)
      ASSERT_OK(session().Send("g", group, {.to = kA, .meta = meta}).Wait());
  });
  Start();
  ASSERT_OK_AND_ASSIGN(const Message message, session().Recv("g", {.source = kB}).Wait());
  EXPECT_TRUE(message.is_group);
  EXPECT_EQ(message.meta, meta);
  EXPECT_EQ(message.source, kB);
  ASSERT_THAT(message.group,
              ElementsAre(testing::Key("weight"), testing::Key("none"), testing::Key("scale")));
  EXPECT_TRUE(BytesOf(message.group[0].second) == weight);
  EXPECT_EQ(*message.group[2].second.data<float>(), scale);

  Data out(kLarge);
  float out_scale = 0;
  const TensorGroup reordered = {{"scale", TensorView(&out_scale, {})},
                                 {"weight", View(out)},
                                 {"none", TensorView(&out_scale, {0})}};
  EXPECT_EQ(Must(session().Recv("g", reordered, {.source = kB}).Wait()).meta, meta);
  EXPECT_TRUE(out == weight);
  EXPECT_EQ(out_scale, scale);
}

TEST_P(Conformance, GroupWhoseDescriptionSpansManyPackets) {
  constexpr int64_t kCount = 30'000;
  constexpr int64_t kEach = 37;
  const auto group_over = [](Data& data) {
    TensorGroup group;
    for (int64_t i = 0; i < kCount; ++i) {
      group.emplace_back(absl::StrCat("model.layers.", i, ".weight"),
                         TensorView(&data[i * kEach], {kEach}));
    }
    return group;
  };
  Data data = Pattern(kCount * kEach, 1);
  AddPeer(kB, [&] { ASSERT_OK(session().Send("g", group_over(data), {.to = kA}).Wait()); });
  Start();
  Data out(data.size());
  ASSERT_OK(session().Recv("g", group_over(out), {.source = kB}).Wait());
  EXPECT_TRUE(out == data);
}

TEST_P(Conformance, TensorAboveFourGiB) {
  if (TensorsAreOnGpu() && TrapsWork()) GTEST_SKIP() << "simulating it takes 16 GiB";
  if (!GetParam().eager && !TensorsAreOnGpu())
    GTEST_SKIP() << "no message this large is eager, so the other mode covers it";
  if (IsEmulated()) GTEST_SKIP() << "the guest has too little memory";
  constexpr int64_t kCount = (int64_t{1} << 29) + 12'345;
  constexpr int64_t kMarkEvery = 100'003;
  AddPeer(kB, [&] {
    // Untouched pages read as zero and take no memory.
    auto* source = static_cast<int64_t*>(mmap(nullptr, kCount * 8, PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    ASSERT_NE(source, MAP_FAILED);
    for (int64_t i = kCount - 1; i >= 0; i -= kMarkEvery) source[i] = i;
    ASSERT_OK(session()
                  .Send("x", TensorView(source, {kCount}), {.to = kA, .timeout = 4 * kLongWait})
                  .Wait());
  });
  Start();
  ASSERT_OK_AND_ASSIGN(const Message message,
                       session().Recv("x", {.source = kB, .timeout = 4 * kLongWait}).Wait());
  ASSERT_THAT(message.tensor.shape(), ElementsAre(kCount));
  const int64_t* values = message.tensor.data<int64_t>();
  int64_t wrong = 0;
  for (int64_t i = kCount - 1, mark = i; i >= 0; --i) {
    wrong += values[i] != (i == mark ? i : 0) ? 1 : 0;
    if (i == mark) mark -= kMarkEvery;
  }
  EXPECT_EQ(wrong, 0);
}

TEST_P(Conformance, MisfitIsRefusedAndTheMessageStays) {
  const std::vector<float> values(10, 1.5F);
  AddPeer(kB, [&] {
    ASSERT_OK(session().Send("x", TensorView(values.data(), {10}), {.to = kA}).Wait());
  });
  Start();
  std::vector<int32_t> integers(10, 7);
  std::vector<float> floats(20, 7);
  const auto receive = [&](const auto& out) {
    return session().Recv("x", out, {.source = kB}).Wait();
  };
  EXPECT_THAT(receive(TensorView(integers.data(), {10})),
              Fails(kInvalidArgument, "float32[10]", "int32[10]"));
  EXPECT_THAT(receive(TensorView(floats.data(), {20})),
              Fails(kInvalidArgument, "float32[10]", "float32[20]"));
  EXPECT_THAT(receive(TensorView(floats.data(), {2, 5})), Fails(kInvalidArgument, "float32[2,5]"));
  EXPECT_THAT(receive(TensorGroup{{"a", TensorView(floats.data(), {10})}}),
              Fails(kInvalidArgument, "a group of 1"));
  EXPECT_THAT(integers, testing::Each(7));
  EXPECT_THAT(floats, testing::Each(7));
  floats.resize(10);
  ASSERT_OK(receive(TensorView(floats.data(), {10})));
  EXPECT_EQ(floats, values);
}

TEST_P(Conformance, MisfitInAGroupNamesTheTensor) {
  Data small(4);
  Data other(5);
  AddPeer(kB, [&] {
    ASSERT_OK(session().Send("g", {{"p", View(small)}, {"q", View(other)}}, {.to = kA}).Wait());
  });
  Start();
  const auto receive = [&](const TensorGroup& out) {
    return session().Recv("g", out, {.source = kB}).Wait();
  };
  EXPECT_THAT(receive({{"p", View(small)}}), Fails(kInvalidArgument, "\"q\""));
  EXPECT_THAT(receive({{"p", View(small)}, {"q", View(small)}}),
              Fails(kInvalidArgument, "\"q\" as uint8[5]", "uint8[4]"));
  EXPECT_THAT(receive({{"p", View(small)}, {"q", View(other)}, {"r", View(small)}}),
              Fails(kInvalidArgument, "\"r\""));
  EXPECT_OK(receive({{"q", View(other)}, {"p", View(small)}}));
}

TEST_P(Conformance, AllocatedResultOutlivesItsWorker) {
  AddPeer(kB, [&] { ASSERT_OK(SendPattern("x", kLarge, 1, {.to = kA})); });
  Start();
  const Future<Message> received = session().Recv("x", {.source = kB});
  ASSERT_OK(received.Wait());
  worker().Stop();
  EXPECT_TRUE(BytesOf(received.Wait()->tensor) == Pattern(kLarge, 1));
}

}  // namespace
}  // namespace tensorferry
