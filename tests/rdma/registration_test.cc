// What becomes of memory that UCX has registered.

#include <sys/mman.h>
#include <sys/wait.h>

#include "dataplane/backends/ucx/memory_events.h"
#include "dataplane/backends/ucx/rdma/settings.h"
#include "tests/rdma/rdma_fixture.h"

namespace tensorferry {
namespace {

constexpr int64_t kMapped = 4 << 20;
constexpr uint64_t kMappedKib = kMapped >> 10;

uint8_t* MapAnew() {
  return static_cast<uint8_t*>(
      mmap(nullptr, kMapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

class Registration : public SoftRoce {
 protected:
  void Link() {
    a_ = &JoinAsNewHost("a/0", one_port_);
    b_ = &JoinAsNewHost("b/0", one_port_);
    ReceiveInto(warm_.data(), 1);  // Registers the source, and whatever UCX needs for itself.
  }

  void ReceiveInto(uint8_t* destination, uint8_t value) {
    std::ranges::fill(source_, value);
    const Future<void> sent = a_->Send("x", View(source_), {.to = "b/0"});
    ASSERT_OK(b_->Recv("x", TensorView(destination, {kMapped}), {.source = "a/0"}).Wait());
    ASSERT_OK(sent.Wait());
    ASSERT_EQ(std::count(destination, destination + kMapped, value), kMapped);
  }

  const WorkerOptions one_port_ = {.transport = Transport::kRdma, .rdma = {.devices = {"rxe0"}}};
  Data source_ = Data(kMapped);
  Data warm_ = Data(kMapped);
  Session* a_ = nullptr;
  Session* b_ = nullptr;
};

TEST_F(Registration, ForkedChildReadsARegisteredTensorAndTheParentGoesOn) {
  JoinAsNewHost("c/0");  // By default, the first context is that of shared memory.
  Link();
  uint8_t* memory = MapAnew();
  // UCX drops its cache at a fork, but not what is in use.
  const RegisteredMemory registered = Must(workers_.back().Register(TensorView(memory, {kMapped})));
  ReceiveInto(memory, 2);
  const pid_t child = fork();
  if (child == 0) _exit(std::count(memory, memory + kMapped, 2) == kMapped ? 0 : 1);
  // The card must still reach the pages that this process sees.
  std::fill_n(memory, kMapped, 0);
  ReceiveInto(memory, 3);
  ReceiveInto(warm_.data(), 4);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(Registration, UnmappedMemoryIsUnpinnedWhileTheWorkerIdles) {
  Link();
  for (uint8_t round : {2, 3}) {
    uint8_t* memory = MapAnew();
    const uint64_t before = PinnedKib();
    ReceiveInto(memory, round);
    const uint64_t cached = PinnedKib();
    ASSERT_GE(cached, before + kMappedKib / 2);
    munmap(memory, kMapped);
    ASSERT_TRUE(Eventually([&] { return PinnedKib() <= cached - kMappedKib / 2; }));
  }
}

TEST_F(Registration, GenerousLimitKeepsTheCache) {
  LimitLockedMemory(rlim_t{64} << 30);
  Link();
  uint8_t* memory = MapAnew();
  const uint64_t before = PinnedKib();
  ReceiveInto(memory, 2);
  const uint64_t cached = PinnedKib();
  EXPECT_GE(cached, before + kMappedKib / 2);
  ReceiveInto(memory, 3);
  EXPECT_LT(PinnedKib(), cached + kMappedKib / 2);
}

TEST_F(Registration, CacheStaysWithinItsShareOfTheLimit) {
  // So many ports leave each room for two mappings, which the guest's memory can exceed.
  const PortSetup setup{.port = "rxe0:1",
                        .ethernet = true,
                        .locked_memory_limit = uint64_t{4} << 30,
                        .ports_sharing_limit = 100,
                        .version = LoadedUcxVersion(),
                        .sees_unmapping = UcxSeesUnmapping()};
  const auto context = Must(UcxContext::Create(SettingsFor(setup), UcxContext::kWithRma));
  const uint64_t before = PinnedKib();
  for (int i = 0; i < 6; ++i) {
    ucp_mem_map_params_t params{};
    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    params.address = MapAnew();
    params.length = kMapped - getpagesize();  // Or UCX might join it to its neighbour.
    ucp_mem_h handle = nullptr;
    ASSERT_EQ(ucp_mem_map(context->get(), &params, &handle), UCS_OK);
    ucp_mem_unmap(context->get(), handle);
  }
  EXPECT_GT(PinnedKib(), before + kMappedKib);
  EXPECT_LT(PinnedKib(), before + 3 * kMappedKib);
}

TEST_F(Registration, TransfersGoOnWhileALargePoolIsRegistered) {
  const WorkerOptions options = {.transport = Transport::kRdma, .rdma = {.rails = 1}};
  Session& a = JoinAsNewHost("a/0", options);
  Session& b = JoinAsNewHost("b/0", options);
  ExpectTransfer(a, "b/0", b, 64 << 10);
  constexpr int64_t kLength = 768 << 20;
  auto* pool = static_cast<uint8_t*>(
      mmap(nullptr, kLength, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  const uint64_t before = MemoryRegion::locked_bytes;
  auto registering = std::async(
      std::launch::async, [&] { return workers_.front().Register(TensorView(pool, {kLength})); });
  // Each of these registers its own memory with the same port.
  int in_between = 0;
  while (registering.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    const bool began = MemoryRegion::locked_bytes > before + (64 << 20);
    ExpectTransfer(a, "b/0", b, 64 << 10);
    in_between += began && MemoryRegion::locked_bytes < before + kLength ? 1 : 0;
  }
  EXPECT_OK(registering.get());
  EXPECT_GT(in_between, 0);
  munmap(pool, kLength);
}

}  // namespace
}  // namespace tensorferry
