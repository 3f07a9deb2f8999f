// Destinations that are the same memory, and receives that are taken back.

#include "tests/conformance/trapped.h"

namespace tensorferry {
namespace {

TEST_P(Conformance, TiedDestinationTakesOnlySourcesThatAreEqualInEveryByte) {
  const std::vector<size_t> sizes = {100, kLarge};
  AddPeer(kB, [&] {
    for (size_t size : sizes) {
      const Data data = Pattern(size, 1);
      Data other = data;
      ASSERT_OK(session().Send("x", {{"a", View(data)}, {"b", View(data)}}, {.to = kA}).Wait());
      ASSERT_OK(session().Send("x", {{"a", View(data)}, {"b", View(other)}}, {.to = kA}).Wait());
      ++other[size / 3];
      ASSERT_OK(session().Send("x", {{"a", View(data)}, {"b", View(other)}}, {.to = kA}).Wait());
    }
  });
  Start();
  for (size_t size : sizes) {
    Data out(size);
    const TensorGroup tied = {{"b", View(out)}, {"a", View(out)}};
    for (int equal = 0; equal < 2; ++equal) {
      ASSERT_OK(session().Recv("x", tied, {.source = kB}).Wait());
      EXPECT_TRUE(out == Pattern(size, 1));
      std::fill(out.begin(), out.end(), 0);
    }
    EXPECT_THAT(session().Recv("x", tied, {.source = kB}).Wait(),
                Fails(kInvalidArgument, "\"b\" and \"a\"", "sources differ"));
    EXPECT_TRUE(out == Data(size));
    EXPECT_EQ(Must(session().Recv("x", {.source = kB}).Wait()).group.size(), 2);
  }
}

TEST_P(Conformance, TransposedTensorsOfManyBandsArriveBesideOthers) {
  constexpr int64_t kHeight = 301;
  constexpr int64_t kWidth = 1777;
  constexpr size_t kSize = kHeight * kWidth * sizeof(int32_t);
  const auto group_of = [](Data& small, Data& matrix, bool transposed) -> TensorGroup {
    const TensorView view(matrix.data(), DType::kInt32, {kHeight, kWidth},
                          transposed ? Dims{1, kHeight} : Dims{kWidth, 1});
    return {{"before", View(small)}, {"matrix", view}};
  };
  Data small = Pattern(7, 2);
  Data rows = Pattern(kSize, 1);
  Data columns(kSize);
  for (int64_t i = 0; i < kHeight * kWidth; ++i)
    std::memcpy(&columns[4 * (i % kWidth * kHeight + i / kWidth)], &rows[4 * i], 4);
  AddPeer(kB, [&] {
    for (const bool transposed : {true, true, false}) {
      const TensorGroup group = group_of(small, transposed ? columns : rows, transposed);
      ASSERT_OK(session().Send("x", group, {.to = kA}).Wait());
    }
  });
  Start();
  for (const bool transposed : {false, true, true}) {
    Data before(small.size());
    Data out(kSize);
    ASSERT_OK(session().Recv("x", group_of(before, out, transposed), {.source = kB}).Wait());
    EXPECT_EQ(before, small);
    EXPECT_TRUE(out == (transposed ? columns : rows));
  }
}

TEST_P(Conformance, UnreceivedMessageGoesToTheNextReceiveAheadOfLaterOnes) {
  AddPeer(kB, [&] {
    for (size_t size : {size_t{9}, kLarge}) {
      for (int seed : {1, 2}) ASSERT_OK(SendPattern("x", size, seed, {.to = kA, .meta = "kept"}));
    }
    ASSERT_OK(session().End("x", {.to = kA}).Wait());
  });
  Start();
  for (size_t size : {size_t{9}, kLarge}) {
    Data out(size);
    const Future<Message> first = session().Recv("x", View(out), {.source = kB});
    const Future<Message> second = session().Recv("x", {.source = kAny});
    ASSERT_OK(first.Wait());
    ASSERT_OK(second.Wait());
    for (const Future<Message>* each : {&second, &first, &first})
      ASSERT_OK(session().Unreceive(*each));
    std::fill(out.begin(), out.end(), 0);
    const Message again = Must(session().Recv("x", {.source = kB}).Wait());
    EXPECT_TRUE(BytesOf(again.tensor) == Pattern(size, 1));
    EXPECT_EQ(again.meta, "kept");
    ExpectPattern("x", size, 2, {.source = kB});
  }
  const Future<Message> end = session().Recv("x", {.source = kAny});
  ASSERT_TRUE(IsEndOfStream(end.Wait().status()));
  ASSERT_OK(session().Unreceive(end));
  EXPECT_TRUE(IsEndOfStream(session().Recv("x", {.source = kAny}).Wait().status()));
}

TEST_P(Conformance, MessageThatIsUnreceivedPartWayComesAgainInFull) {
  SKIP_WITHOUT_TRAPS();
  PeerProcess& sender = AddPeer(kB, [&] {
    const TrappedSource source;
    EXPECT_OK(session().Send("x", source.view(), {.to = kA}).Wait());
  });
  Start();
  Data out(kHuge, 1);
  const Future<Message> received = session().Recv("x", Rows(out), {.source = kB});
  sender.AwaitFrozen();
  ASSERT_OK(session().Unreceive(received));
  EXPECT_THAT(received.Wait(), Fails(kCancelled));
  EXPECT_EQ(out[0], 0);
  std::fill(out.begin(), out.end(), 0xab);
  sender.Resume();
  Data next(kHuge, 1);
  ASSERT_OK(session().Recv("x", Rows(next), {.source = kB}).Wait());
  EXPECT_EQ(CountBytes(next.data(), next.size(), 0), kHuge);
  EXPECT_EQ(CountBytes(out.data(), out.size(), 0xab), kHuge);
}

}  // namespace
}  // namespace tensorferry
