// What only RDMA has. The tests that break things run only in the Soft-RoCE guest.

#include <sys/mman.h>

#include "dataplane/backends/ucx/rdma/registrar.h"
#include "tensor/checksum.h"
#include "tests/rdma/rdma_fixture.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

using testing::HasSubstr;

constexpr size_t kSize = 8 << 20;
constexpr size_t kMaxPacketSize = 4096;

TEST_F(Rdma, PayloadIsReadInPlaceAndDoesNotCrossLoopback) {
  Session& a = JoinAsNewHost("a/0", forced_);
  Session& b = JoinAsNewHost("b/0", forced_);
  ASSERT_OK(a.PathTo("b/0"));
  const uint64_t loopback = LoopbackBytes();
  ExpectTransfer(a, "b/0", b, kSize);
  EXPECT_LT(LoopbackBytes() - loopback, kSize / 8);
  EXPECT_THAT(Must(a.PathTo("b/0")).fallback_reason, testing::Not(HasSubstr("copied")));
}

// Soft-RoCE counts no opcodes, so this goes by what only a one-sided get can do: the owner's CPU
// may not touch the blocks, but its card has them pinned.
TEST_F(Rdma, LongRunsOfPoolsAndPublicationsAreReadWithoutTheOwnersCpu) {
  Session& a = JoinAsNewHost("a/0", forced_);
  Session& b = JoinAsNewHost("b/0", forced_);
  constexpr int64_t kBlock = 16 << 10;
  constexpr int64_t kLength = 64 * kBlock;
  const Data contents = Pattern(kLength, 1);
  auto* memory = static_cast<uint8_t*>(
      mmap(nullptr, kLength, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::copy(contents.begin(), contents.end(), memory);
  const Pool pool = Must(a.Expose("kv", {{"", TensorView(memory, {64, kBlock})}}));
  const Publication published =
      Must(a.Publish("policy", {{"w", TensorView(memory, {kLength})}}, {.copy = false}));
  ASSERT_EQ(mprotect(memory, kLength, PROT_NONE), 0);
  // The owner reads only these samples, to see whether a borrowed tensor has changed.
  for (const ByteRange& sample : SamplesOf(kLength)) {
    const size_t into_page = sample.offset % getpagesize();
    ASSERT_EQ(mprotect(memory + sample.offset - into_page, into_page + sample.length, PROT_READ),
              0);
  }

  // Consecutive blocks make one run.
  Data out(8 * kBlock);
  ASSERT_OK(Must(b.Open("kv", "a/0"))
                .Read({.index = {{40, 41, 42, 43, 7, 8, 9, 10}}},
                      {{"", TensorView(out.data(), {8, kBlock})}})
                .Wait());
  EXPECT_EQ(std::memcmp(out.data(), &contents[40 * kBlock], 4 * kBlock), 0);
  EXPECT_EQ(std::memcmp(&out[4 * kBlock], &contents[7 * kBlock], 4 * kBlock), 0);
  EXPECT_TRUE(BytesOf(Must(b.Fetch("policy", {}).Wait()).tensors.at(0).second) == contents);
}

TEST_F(Rdma, WithATokenItSaysThatItIsInClearAndEncryptRefusesIt) {
  const Credentials token = {.token = "a-token-for-this-test"};
  RestartMaster({.credentials = token, .heartbeat_interval = absl::Seconds(2)});
  Session& a = JoinAsNewHost("a/0", {.credentials = token});
  Session& b = JoinAsNewHost("b/0", {.credentials = token});
  Session& c = JoinAsNewHost("c/0", {.credentials = token, .encrypt = true});
  ExpectTransfer(a, "b/0", b, kLarge);
  ExpectTransfer(a, "c/0", c, kLarge);
  const Path in_clear = Must(a.PathTo("b/0"));
  EXPECT_EQ(in_clear.transport, Transport::kRdma);
  EXPECT_FALSE(in_clear.encrypted);
  const Path encrypted = Must(a.PathTo("c/0"));
  EXPECT_EQ(encrypted.transport, Transport::kTcp);
  EXPECT_TRUE(encrypted.encrypted);
  EXPECT_THAT(encrypted.fallback_reason, HasSubstr("encrypt is on"));
}

TEST_F(Rdma, MemoryMappedAnewAtOneAddressIsNeverStale) {
  Session& a = JoinAsNewHost("a/0", forced_);
  Session& b = JoinAsNewHost("b/0", forced_);
  EXPECT_EQ(UcxSeesUnmapping(), std::getenv("UCX_MEM_EVENTS") == nullptr);
  constexpr int64_t kLength = 1 << 20;
  const auto map = [](void* where, int placing) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | placing;
    void* memory = mmap(where, kLength, PROT_READ | PROT_WRITE, flags, -1, 0);
    EXPECT_NE(memory, MAP_FAILED);
    return static_cast<uint8_t*>(memory);
  };
  const std::vector<std::function<void(void*)>> renewals = {
      [](void*) {}, [&](void* at) { munmap(at, kLength), map(at, MAP_FIXED_NOREPLACE); },
      [&](void* at) { map(at, MAP_FIXED); }, [](void* at) { madvise(at, kLength, MADV_DONTNEED); },
      [&](void* at) {
        mremap(map(nullptr, 0), kLength, kLength, MREMAP_MAYMOVE | MREMAP_FIXED, at);
      }};
  // The kernel places no mapping here, so no other thread takes a range that is unmapped for a
  // moment.
  uint8_t* source = map(reinterpret_cast<void*>(0x100'0000'0000), MAP_FIXED_NOREPLACE);
  uint8_t* destination = map(source + kLength, MAP_FIXED_NOREPLACE);
  uint8_t value = 0;
  for (const auto& renew : renewals) {
    renew(source);
    renew(destination);
    std::fill_n(source, kLength, ++value);
    const Future<void> sent = a.Send("x", TensorView(source, {kLength}), {.to = "b/0"});
    ASSERT_OK(b.Recv("x", TensorView(destination, {kLength}), {.source = "a/0"}).Wait());
    ASSERT_OK(sent.Wait());
    EXPECT_EQ(std::count(destination, destination + kLength, value), kLength)
        << "renewal " << +value;
  }
}

TEST_F(Rdma, RegisteredPoolServesItsViewsAndMayOutliveTheWorker) {
  Session& a = JoinAsNewHost("a/0", forced_);
  Session& b = JoinAsNewHost("b/0", forced_);
  ExpectTransfer(a, "b/0", b, 9);
  const Data pool = Pattern(kSize, 1);
  const uint64_t before = PinnedKib();
  const uint64_t counted = MemoryRegion::locked_bytes;
  Must(workers_.front().Register(TensorView(pool.data(), {1})));
  EXPECT_EQ(MemoryRegion::locked_bytes, counted);
  const RegisteredMemory registered = Must(workers_.front().Register(View(pool)));
  EXPECT_EQ(MemoryRegion::locked_bytes, counted + kSize);
  EXPECT_GE(PinnedKib(), before + (kSize >> 11));
  constexpr int64_t kPart = 100'001;
  const Future<void> sent = a.Send("x", TensorView(&pool[kPart], {kPart}), {.to = "b/0"});
  EXPECT_TRUE(BytesOf(Must(b.Recv("x", {.source = "a/0"}).Wait()).tensor) ==
              Data(&pool[kPart], &pool[2 * kPart]));
  EXPECT_OK(sent.Wait());
  sessions_.clear();
  workers_.clear();
}

TEST_F(Rdma, MemoryThatCannotBeRegisteredIsCopiedAndThePathSaysSo) {
  Session& a = JoinAsNewHost("a/0", forced_);
  Session& b = JoinAsNewHost("b/0", forced_);
  constexpr int64_t kLength = 1 << 20;
  auto* read_only = static_cast<const uint8_t*>(
      mmap(nullptr, kLength, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  Data out(kLength, 1);
  const Future<void> sent = a.Send("x", TensorView(read_only, {kLength}), {.to = "b/0"});
  ASSERT_OK(b.Recv("x", View(out), {.source = "a/0"}).Wait());
  EXPECT_TRUE(out == Data(kLength, 0));
  EXPECT_THAT(Must(a.PathTo("b/0")).fallback_reason, HasSubstr("copied rather than read in place"));
}

TEST_F(SoftRoce, MixedClusterUsesRdmaWhereBothEndsHaveIt) {
  Session& a = JoinAsNewHost("a/0", {.rdma = {.gid_index = 1}});
  Session& b =
      JoinAsNewHost("b/0", {.rdma = {.gid_index = 1, .service_level = 0, .traffic_class = 0}});
  EXPECT_EQ(Must(a.PathTo("b/0")).transport, Transport::kRdma);
  ExpectTransfer(a, "b/0", b, kLarge);
  Session& c = *[&] {
    const ScopedVariable devices("UCX_NET_DEVICES", "lo");
    return &JoinAsNewHost("c/0");
  }();
  const Path path = Must(a.PathTo("c/0"));
  EXPECT_EQ(path.transport, Transport::kTcp);
  EXPECT_THAT(path.fallback_reason, HasSubstr("UCX_NET_DEVICES=lo names no RDMA device"));
  ExpectTransfer(a, "c/0", c, kLarge);
}

TEST_F(SoftRoce, PortCountersShowThePayloadOnBothRails) {
  Session& a = JoinAsNewHost("a/0");
  Session& b = JoinAsNewHost("b/0");
  const Path path = Must(a.PathTo("b/0"));
  std::array packets = {PacketsSent(0), PacketsSent(1)};
  ExpectTransfer(a, "b/0", b, kSize);
  packets = {PacketsSent(0) - packets[0], PacketsSent(1) - packets[1]};
  EXPECT_GE(packets[0] + packets[1], kSize / kMaxPacketSize);
  EXPECT_EQ(path.interface, "rxe0:1,rxe1:1");
  EXPECT_THAT(packets, testing::Each(testing::Ge(kSize / kMaxPacketSize / 4)));
}

TEST_F(SoftRoce, PresentButNotConnectingFallsBackToTcp) {
  Session& a = JoinAsNewHost("a/0", {.rdma = {.devices = {"rxe0"}}});
  Session& b = JoinAsNewHost("b/0", {.rdma = {.devices = {"rxe1:1"}}});
  ExpectTransfer(a, "b/0", b, kLarge);
  const Path path = Must(a.PathTo("b/0"));
  EXPECT_EQ(path.transport, Transport::kTcp);
  EXPECT_THAT(path.fallback_reason, HasSubstr("rdma: on /job:"));
  EXPECT_THAT(TryWorker("c/0", {.rdma = {.devices = {"mlx5_0"}}}),
              Fails(kInvalidArgument, "mlx5_0", "rxe0:1 is ACTIVE"));
}

TEST_F(SoftRoce, UcxsOwnReasonReachesTheError) {
  const ScopedVariable impossible("UCX_RC_VERBS_TX_MIN_SGE", "1000");
  Session& a = JoinAsNewHost("a/0", forced_);
  JoinAsNewHost("b/0", forced_);
  EXPECT_THAT(a.PathTo("b/0"), Fails(kUnavailable, "UCX cannot create a worker", "sge:1000"));
}

TEST_F(SoftRoce, LowLockedMemoryLimitIsNamed) {
  for (rlim_t limit : {64 << 10, 8 << 20}) {
    LimitLockedMemory(limit);
    EXPECT_THAT(TryWorker("c/0", forced_),
                Fails(kFailedPrecondition, "locked-memory limit is", "ulimit -l"));
  }
  Session& a = JoinAsNewHost("a/0");
  Session& b = JoinAsNewHost("b/0");
  ExpectTransfer(a, "b/0", b, kLarge);
  EXPECT_THAT(Must(a.PathTo("b/0")).fallback_reason, HasSubstr("the locked-memory limit is 8 MiB"));
}

TEST_F(SoftRoce, TensorLargerThanTheLockedMemoryLimit) {
  LimitLockedMemory(64 << 20);  // Both workers share it.
  Session& a = JoinAsNewHost("a/0", forced_);
  Session& b = JoinAsNewHost("b/0", forced_);
  ExpectTransfer(a, "b/0", b, 80 << 20);
  const Data pool(80 << 20);
  EXPECT_THAT(workers_.front().Register(View(pool)), Fails(kResourceExhausted, "ulimit -l"));
}

}  // namespace
}  // namespace tensorferry
