// Transfers from Worker::Empty and from snapshots. On shared memory the receiver maps them.

#include <unistd.h>

#include <filesystem>
#include <numeric>

#include "base/clock.h"
#include "tests/conformance/trapped.h"
#include "tests/support/peers_blocks.h"

namespace tensorferry {
namespace {

Tensor MappedCopyOf(Worker& worker, const Data& data) {
  Tensor tensor = Must(worker.Empty(DType::kUInt8, {std::ssize(data)}));
  std::memcpy(tensor.data(), data.data(), data.size());
  return tensor;
}

Tensor HugeMapped(Worker& worker, uint8_t value) {
  Tensor tensor = Must(worker.Empty(DType::kUInt8, {kHuge / kRow, kRow}));
  std::memset(tensor.data(), value, kHuge);
  return tensor;
}

TEST_P(Conformance, MappedMemoryIsMappedOnceAndUnmappedWhenItIsFreed) {
  PeerProcess& sender = AddPeer(kB, [&] {
    Tensor tensor = MappedCopyOf(worker(), Data(kLarge));
    for (int seed : {1, 2}) {
      std::memcpy(tensor.data(), Pattern(kLarge, seed).data(), kLarge);
      ASSERT_OK(session().Send("x", tensor.view(), {.to = kA}).Wait());
    }
    AwaitTest();
    tensor = {};
    AwaitTest();
    // The new block takes the old one's descriptor, and most likely its address.
    ASSERT_OK(
        session().Send("x", MappedCopyOf(worker(), Pattern(kLarge, 3)).view(), {.to = kA}).Wait());
  });
  Start();
  for (int seed : {1, 2}) ExpectPattern("x", kLarge, seed, {.source = kB});
  EXPECT_EQ(CountPeersBlocks(), GetParam().transport == Transport::kShm ? 1 : 0);
  sender.Signal();
  EXPECT_TRUE(Eventually([] { return CountPeersBlocks() == 0; }));
  sender.Signal();
  ExpectPattern("x", kLarge, 3, {.source = kB});
}

TEST_P(Conformance, GroupsThatMixMappedAndOtherMemoryArriveInAnyLayout) {
  SKIP_UNLESS_MAPPED();
  constexpr int kMessages = 12;
  constexpr int kTensors = 5;
  const auto layouts_of = [](int message, bool for_sender) {
    std::mt19937 shapes(message);
    std::mt19937 strides(2 * message + (for_sender ? 1 : 0));
    std::list<RandomLayout> layouts;
    for (int i = 0; i < kTensors; ++i) {
      const auto extent = [&](int most) { return static_cast<int64_t>(1 + shapes() % most); };
      const DType dtype = shapes() % 2 == 0 ? DType::kUInt8 : DType::kInt64;
      layouts.emplace_back(strides, dtype, Dims{extent(i % 2 == 0 ? 120 : 3), extent(700)});
    }
    return layouts;
  };
  AddPeer(kB, [&] {
    for (int message = 0; message < kMessages; ++message) {
      std::list<RandomLayout> layouts = layouts_of(message, /*for_sender=*/true);
      std::vector<Tensor> mapped;
      TensorGroup group;
      for (RandomLayout& each : layouts) {
        if ((message + group.size()) % 4 != 0) {
          const ptrdiff_t first = static_cast<uint8_t*>(each.view.data) - each.memory.data();
          each.view.data =
              mapped.emplace_back(MappedCopyOf(worker(), each.memory)).data<uint8_t>() + first;
        }
        group.emplace_back(absl::StrCat(group.size()), each.view);
      }
      ASSERT_OK(session().Send("x", group, {.to = kA}).Wait());
    }
  });
  Start();
  for (int message = 0; message < kMessages; ++message) {
    const std::list<RandomLayout> sources = layouts_of(message, /*for_sender=*/true);
    const std::list<RandomLayout> outs = layouts_of(message, /*for_sender=*/false);
    TensorGroup group;
    std::list<Data> expected;
    for (auto source = sources.begin(); const RandomLayout& out : outs) {
      group.emplace_back(absl::StrCat(group.size()), out.view);
      expected.push_back(out.MemoryAfterScatter((source++)->Gather()));
    }
    ASSERT_OK(session().Recv("x", group, {.source = kB}).Wait());
    EXPECT_TRUE(std::ranges::equal(outs, expected, {}, &RandomLayout::memory)) << message;
  }
}

TEST_P(Conformance, ScatteredBlocksOfMappedLayersAreReadInPlace) {
  SKIP_UNLESS_MAPPED();
  constexpr int64_t kBlocks = 3000;  // More than one grant lists.
  std::vector<int64_t> index(kBlocks);
  std::iota(index.begin(), index.end(), 0);
  std::shuffle(index.begin(), index.end(), std::mt19937(1));
  const auto rows = [](void* data) {
    return TensorView(static_cast<uint8_t*>(data), {kBlocks, kRow});
  };
  AddPeer(kB, [&] {
    const Tensor keys = MappedCopyOf(worker(), Pattern(kBlocks * kRow, 1));
    const Tensor values = MappedCopyOf(worker(), Pattern(kBlocks * kRow, 2));
    const Pool pool =
        Must(session().Expose("kv", {{"k", rows(keys.data())}, {"v", rows(values.data())}}));
    Sync(kA);
  });
  Start();
  std::array<Data, 2> outs = {Data(kBlocks * kRow), Data(kBlocks * kRow)};
  ASSERT_OK(Must(session().Open("kv", kB))
                .Read({.index = index}, {{"k", Rows(outs[0])}, {"v", Rows(outs[1])}})
                .Wait());
  EXPECT_EQ(CountPeersBlocks(), 2);
  for (int layer : {0, 1}) {
    const Data source = Pattern(kBlocks * kRow, layer + 1);
    for (int64_t i = 0; i < kBlocks; ++i)
      ASSERT_EQ(std::memcmp(&outs[layer][i * kRow], &source[index[i] * kRow], kRow), 0) << i;
  }
  Sync(kB);
}

TEST_P(Conformance, SnapshotIsReadInPlace) {
  SKIP_UNLESS_MAPPED();
  const Data weights = Pattern(kLarge, 1);
  AddPeer(kB, [&] {
    const Publication publication =
        Must(session().Publish("policy", {{"w", Shard(View(weights))}}, {}));
    Sync(kA);
  });
  Start();
  Data out(kLarge);
  ASSERT_OK(session().Fetch("policy", {{"w", Shard(View(out))}}, {}).Wait());
  EXPECT_TRUE(out == weights);
  EXPECT_EQ(CountPeersBlocks(), 1);
  Sync(kB);
}

TEST_P(Conformance, MappedSenderKilledPartWayFailsTheReceiveAndIsUnmapped) {
  SKIP_UNLESS_MAPPED();
  PeerProcess& sender = AddPeer(kB, [&] {
    session().Send("x", HugeMapped(worker(), 1).view(), {.to = kC}).Wait().IgnoreError();
  });
  PeerProcess& receiver = AddPeer(kC, [&] {
    const TrappedDestination destination;
    EXPECT_THAT(session().Recv("x", destination.view(), {.source = kB}).Wait(),
                Fails(kUnavailable, kB));
    EXPECT_TRUE(Eventually([] { return CountPeersBlocks() == 0; }));
  });
  Start();
  receiver.AwaitFrozen();
  sender.Kill();
  receiver.Resume();
}

TEST_P(Conformance, MappedMemoryThatIsTakenBackPartWayIsNotDelivered) {
  SKIP_UNLESS_MAPPED();
  master_options_.heartbeat_interval = absl::Minutes(10);
  PeerProcess& receiver = AddPeer(kB, [&] {
    const TrappedDestination destination;
    EXPECT_FALSE(session().Recv("x", destination.view(), {.source = kA}).Wait().ok());
  });
  Start();
  const Tensor tensor = HugeMapped(worker(), 1);
  const Future<void> sent = session().Send("x", tensor.view(), {.to = kB});
  receiver.AwaitFrozen();
  sent.Cancel();
  EXPECT_THAT(sent.Wait(), Fails(kCancelled));
  std::memset(tensor.data(), 2, kHuge);
  receiver.Resume();
}

TEST_P(Conformance, ReceiveOfMappedMemoryThatIsCancelledIsNeverWrittenAgain) {
  SKIP_UNLESS_MAPPED();
  constexpr int kTries = 4;
  AddPeer(kB, [&] {
    const Tensor tensor = HugeMapped(worker(), 1);
    for (int step = 0; step < kTries; ++step) {
      const Future<void> sent = session().Send("x", tensor.view(), {.to = kA, .step = step});
      Sync(kA);
      sent.Cancel();
      sent.Wait().IgnoreError();
      Sync(kA);
    }
  });
  Start();
  Data out(kHuge);
  for (int step = 0; step < kTries; ++step) {
    const Future<Message> received = session().Recv("x", Rows(out), {.source = kB, .step = step});
    const Instant give_up = Now() + absl::ToChronoNanoseconds(kLongWait);
    while (Unwatched([&] { return *static_cast<volatile uint8_t*>(out.data()); }) != 1)
      ASSERT_LT(Now(), give_up);
    received.Cancel();
    received.Wait().IgnoreError();
    std::fill(out.rbegin(), out.rend(), 0xab);
    Sync(kB);
    Sync(kB);
    EXPECT_EQ(CountBytes(out.data(), kHuge, 0xab), kHuge);
  }
}

TEST_P(Conformance, MemoryThatCannotBeMappedComesInChunksAndThePathSaysWhy) {
  SKIP_UNLESS_MAPPED();
  AddPeer(kB, [&] {
    const Tensor tensor = MappedCopyOf(worker(), Pattern(kLarge, 1));
    // As in a program that closes descriptors which it does not know, and then opens other files.
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed;
      if (std::filesystem::read_symlink(entry, closed).string().starts_with("/memfd:tensorferry"))
        ASSERT_GE(dup2(STDERR_FILENO, std::stoi(entry.path().filename())), 0);
    }
    ASSERT_OK(session().Send("x", tensor.view(), {.to = kA}).Wait());
  });
  Start();
  ExpectPattern("x", kLarge, 1, {.source = kB});
  EXPECT_THAT(Must(session().PathTo(kB)).fallback_reason,
              testing::HasSubstr("is not the peer's memory"));
}

}  // namespace
}  // namespace tensorferry
