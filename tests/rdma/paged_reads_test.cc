// What reading paged memory costs on RDMA, counted at UCX's door and by the worker's own metric.

#include <dlfcn.h>
#include <fcntl.h>

#include <numeric>

#include <ucp/api/ucp.h>

#include "base/net/network.h"
#include "tests/rdma/rdma_fixture.h"

namespace {

std::atomic<int> messages_sent;
std::atomic<int> keys_unpacked;

}  // namespace

// These stand in front of UCX's own, for the whole test program.
extern "C" ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void* header,
                                            size_t header_length, const void* buffer, size_t count,
                                            const ucp_request_param_t* param) {
  static const auto real = reinterpret_cast<decltype(&ucp_am_send_nbx)>(dlsym(RTLD_NEXT, __func__));
  ++messages_sent;
  return real(ep, id, header, header_length, buffer, count, param);
}

extern "C" ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void* rkey_buffer,
                                           ucp_rkey_h* rkey_p) {
  static const auto real =
      reinterpret_cast<decltype(&ucp_ep_rkey_unpack)>(dlsym(RTLD_NEXT, __func__));
  ++keys_unpacked;
  return real(ep, rkey_buffer, rkey_p);
}

namespace tensorferry {
namespace {

uint64_t CopiedBytesOf(const Worker& worker) {
  const FileDescriptor socket =
      Must(BeginConnecting(Must(HostPort::Parse(worker.metrics_address(), 0))));
  fcntl(socket.get(), F_SETFL, 0);
  const std::string_view request = "GET /metrics HTTP/1.0\r\n\r\n";
  EXPECT_EQ(write(socket.get(), request.data(), request.size()), std::ssize(request));
  std::string page(1 << 20, '\0');
  EXPECT_GT(recv(socket.get(), page.data(), page.size(), MSG_WAITALL), 0);
  const std::string_view name = "\ntensorferry_rdma_copied_bytes_total ";
  return static_cast<uint64_t>(std::stod(page.substr(page.find(name)).substr(name.size())));
}

class PagedReads : public Rdma {
 protected:
  static constexpr int64_t kBlocks = 600;

  void SetUp() override {
    Rdma::SetUp();
    if (IsSkipped()) return;
    // No ping comes between the counts.
    RestartMaster({.heartbeat_interval = absl::Minutes(10)});
    const WorkerOptions options = {.transport = Transport::kRdma, .metrics = "127.0.0.1"};
    owner_ = &JoinAsNewHost("a/0", options);
    reader_ = &JoinAsNewHost("b/0", options);
  }
  void TearDown() override { pool_.reset(); }

  RemotePool Expose(int64_t block) {
    block_ = block;
    pool_.reset();
    contents_ = Pattern(kBlocks * block, block);
    out_.assign(contents_.size(), 0);
    pool_ = Must(owner_->Expose("kv", Layer(contents_), {.writable = true}));
    return Must(reader_->Open("kv", "a/0"));
  }
  TensorGroup Layer(Data& data) const { return {{"", TensorView(data.data(), {kBlocks, block_})}}; }

  // No two adjoin.
  std::vector<int64_t> Scattered(size_t count) {
    std::vector<int64_t> index(kBlocks / 2);
    std::ranges::generate(index, [next = -2]() mutable { return next += 2; });
    std::ranges::shuffle(index, random_);
    index.resize(count);
    return index;
  }

  // With a lease, which the read releases.
  void ExpectRead(const RemotePool& remote, size_t count) {
    const std::vector<int64_t> from = Scattered(count);
    const std::vector<int64_t> to = Scattered(count);
    const BlockLease lease = Must(pool_->Lease(from));
    ASSERT_OK(remote.Read({.ticket = lease.ticket(), .local_index = to}, Layer(out_)).Wait());
    EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
    for (size_t i = 0; i < count; ++i)
      ASSERT_EQ(std::memcmp(&out_[to[i] * block_], &contents_[from[i] * block_], block_), 0);
  }

  uint64_t CopiedBytes() const {
    return CopiedBytesOf(workers_.front()) + CopiedBytesOf(workers_.back());
  }

  Session* owner_ = nullptr;
  Session* reader_ = nullptr;
  std::mt19937 random_{1};
  int64_t block_ = 0;
  Data contents_;
  Data out_;
  std::optional<Pool> pool_;
};

TEST_F(PagedReads, AWarmReadTakesAFewMessagesAndUnpacksNoKey) {
  const RemotePool remote = Expose(4 << 10);
  ExpectRead(remote, 256);
  EXPECT_GT(keys_unpacked, 0);
  messages_sent = keys_unpacked = 0;
  ExpectRead(remote, 256);
  // The request, the answer, its grant, and that it was read, confirmed and received.
  EXPECT_EQ(messages_sent, 6);
  EXPECT_EQ(keys_unpacked, 0);
}

TEST_F(PagedReads, OnlyRunsUnder4KiBAreCopied) {
  for (const int64_t block : {4096, 5000, 32 << 10}) {
    const RemotePool remote = Expose(block);
    for (const size_t count : {1, 40}) ExpectRead(remote, count);
    ASSERT_OK(remote.Write({.index = {{7}}}, Layer(out_)).Wait());
    EXPECT_EQ(std::memcmp(out_.data(), &contents_[7 * block], block), 0);
  }
  EXPECT_EQ(CopiedBytes(), 0);
  ExpectRead(Expose(4095), 40);
  EXPECT_EQ(CopiedBytes(), 2 * 40 * 4095);
}

TEST_F(PagedReads, ReadThatIsCancelledKeepsTheLease) {
  const RemotePool remote = Expose(4 << 10);
  const BlockLease lease = Must(pool_->Lease(Scattered(256)));
  const Blocks blocks = {.ticket = lease.ticket(), .local_index = Scattered(256)};
  const Future<void> read = remote.Read(blocks, Layer(out_));
  read.Cancel();
  // The cancel may come too late, and then the read has released it.
  if (!read.Wait().ok()) EXPECT_OK(remote.Read(blocks, Layer(out_)).Wait());
  EXPECT_EQ(Must(lease.Returned().Wait()), LeaseEnd::kReleased);
  EXPECT_THAT(remote.Read(blocks, Layer(out_)).Wait(), Fails(kAborted, "released"));
}

TEST_F(PagedReads, TheNextVersionOfASnapshotUnpacksNoKey) {
  Data weights = Pattern(1 << 20, 1);
  Data out(weights.size());
  std::vector<Publication> published;
  for (int version = 0; version < 5; ++version) {
    keys_unpacked = 0;
    ++weights[9];
    published.push_back(
        Must(owner_->Publish("policy", {{"w", View(weights)}}, {.version = version})));
    ASSERT_OK(reader_->Fetch("policy", {{"w", View(out)}}, {}).Wait());
    EXPECT_TRUE(out == weights);
  }
  EXPECT_EQ(keys_unpacked, 0);
}

}  // namespace
}  // namespace tensorferry
