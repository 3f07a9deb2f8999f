// What the two ends of a flow do, for each workload.

#include <numeric>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "base/status.h"
#include "perf/bench/agent/flow_endpoint.h"

namespace tensorferry::bench {
namespace {

// Keeps a transfer in flight from each slot.
class WindowedEndpoint : public FlowEndpoint {
 public:
  using FlowEndpoint::FlowEndpoint;

 protected:
  virtual Future<void> Begin(size_t slot) = 0;
  // The slot is not reused until the returned future, if any, is done.
  virtual std::optional<Future<Message>> OnTransferDone(size_t /*slot*/) { return std::nullopt; }

  Coroutine Call() override {
    const size_t window = buffers_.size();
    std::vector<Future<void>> transfers(window);
    std::vector<Instant> started(window);
    Instant now = Now();
    for (uint64_t begun = 0, done = 0; done < begun || WantsMore(begun, now);) {
      if (begun - done < window && WantsMore(begun, now)) {
        const size_t slot = begun++ % window;
        started[slot] = now;
        transfers[slot] = Begin(slot);
        now = Now();
        continue;
      }
      const size_t slot = done++ % window;
      co_yield transfers[slot];
      Check(transfers[slot].Wait());
      now = Now();
      RecordLatency(now - started[slot]);
      if (const std::optional<Future<Message>> answer = OnTransferDone(slot)) {
        co_yield *answer;
        Check(answer->Wait().status());
        now = Now();
      }
    }
    const Future<void> end = EndPass();
    co_yield end;
    Check(end.Wait());
  }
};

class SendEndpoint : public WindowedEndpoint {
 public:
  using WindowedEndpoint::WindowedEndpoint;

 private:
  Future<void> Begin(size_t slot) override {
    buffers_.Write(slot, ++number_, coverage_);
    return session_->Send(key_, buffers_.View(slot), to_);
  }

  Coroutine Respond() override {
    std::vector<Future<Message>> receives(buffers_.size());
    for (size_t slot = 0; slot < buffers_.size(); ++slot)
      receives[slot] = session_->Recv(key_, buffers_.View(slot), from_);
    for (size_t slot = 0;; slot = (slot + 1) % buffers_.size()) {
      co_yield receives[slot];
      if (!WaitForMessage(receives[slot])) co_return;
      buffers_.Verify(slot, ++number_, coverage_);
      receives[slot] = session_->Recv(key_, buffers_.View(slot), from_);
    }
  }
};

class PingPongEndpoint : public FlowEndpoint {
 public:
  using FlowEndpoint::FlowEndpoint;

 private:
  Coroutine Call() override {
    Future<void> ping;
    Future<Message> pong;
    Instant now = Now();
    for (uint64_t begun = 0; WantsMore(begun, now); ++begun) {
      buffers_.Write(0, ++number_, coverage_);
      ping = session_->Send(key_, buffers_.View(0), to_);
      pong = session_->Recv(key_, buffers_.View(1), from_);
      co_yield ping;
      Check(ping.Wait());
      co_yield pong;
      Check(pong.Wait().status());
      buffers_.Verify(1, number_, coverage_);
      const Instant before = std::exchange(now, Now());
      RecordLatency(now - before, /*messages=*/2);
    }
    const Future<void> end = EndPass();
    co_yield end;
    Check(end.Wait());
  }

  // The next receive is posted while the answer travels.
  Coroutine Respond() override {
    Future<Message> ping = session_->Recv(key_, buffers_.View(0), from_);
    for (size_t slot = 0;; slot ^= 1) {
      co_yield ping;
      if (!WaitForMessage(ping)) co_return;
      const Future<void> pong = session_->Send(key_, buffers_.View(slot), to_);
      ping = session_->Recv(key_, buffers_.View(slot ^ 1), from_);
      co_yield pong;
      Check(pong.Wait());
    }
  }
};

// The responder exposes its slots, each as a layer of one block.
class PoolEndpoint : public WindowedEndpoint {
 public:
  using WindowedEndpoint::WindowedEndpoint;

 protected:
  std::pair<std::string, TensorView> Layer(size_t layer, size_t slot) const {
    TensorView view = buffers_.View(slot);
    view.shape.insert(view.shape.begin(), 1);
    return {absl::StrCat(layer), view};
  }

  const RemotePool& remote() {
    if (!remote_) remote_ = Checked(session_->Open(name_, peer_));
    return *remote_;
  }

  const Blocks one_block_{.index = std::vector<int64_t>{0}};

 private:
  void Expose() override {
    if (is_caller_) return;
    TensorGroup layers;
    for (size_t slot = 0; slot < buffers_.size(); ++slot) {
      buffers_.Write(slot, flow_.work == Workload::kRead ? slot : 0, Coverage::kEveryByte);
      layers.push_back(Layer(slot, slot));
    }
    pool_ = Checked(session_->Expose(name_, layers, {.writable = true}));
  }

  std::optional<Pool> pool_;
  std::optional<RemotePool> remote_;
};

class ReadEndpoint : public PoolEndpoint {
 public:
  using PoolEndpoint::PoolEndpoint;

 private:
  // Each slot reads the owner's two in turn, so that its stamps change.
  Future<void> Begin(size_t slot) override {
    turns_[slot] ^= 1;
    return remote().Read(one_block_, {Layer(turns_[slot], slot)});
  }

  std::optional<Future<Message>> OnTransferDone(size_t slot) override {
    buffers_.Verify(slot, turns_[slot], coverage_);
    return std::nullopt;
  }

  Coroutine Respond() override {
    RecvOptions until_the_end = from_;
    until_the_end.timeout = absl::InfiniteDuration();  // The reader has the deadlines.
    const Future<Message> end = session_->Recv(key_, until_the_end);
    co_yield end;
    WaitForMessage(end);
  }

  std::vector<size_t> turns_ = std::vector<size_t>(buffers_.size());
};

// The owner checks each write before its block is written again.
class WriteEndpoint : public PoolEndpoint {
 public:
  using PoolEndpoint::PoolEndpoint;

 private:
  Future<void> Begin(size_t slot) override {
    buffers_.Write(slot, ++number_, coverage_);
    return remote().Write(one_block_, {Layer(slot, slot)},
                          {.notice = key_, .meta = absl::StrCat(number_ * buffers_.size() + slot)});
  }

  std::optional<Future<Message>> OnTransferDone(size_t slot) override {
    return session_->Recv(key_, {.source = peer_, .step = static_cast<int64_t>(slot)});
  }

  Coroutine Respond() override {
    std::vector<Future<void>> answers(buffers_.size());
    SendOptions about_slot = to_;
    while (true) {
      const Future<Message> next = session_->Recv(key_, from_);
      co_yield next;
      const std::optional<Message> notice = WaitForMessage(next);
      uint64_t both = 0;
      if (!notice) co_return;
      if (!absl::SimpleAtoi(notice->meta, &both)) Check(absl::DataLossError("a notice is wrong"));
      const size_t slot = both % buffers_.size();
      buffers_.Verify(slot, both / buffers_.size(), coverage_);
      co_yield answers[slot];
      about_slot.step = static_cast<int64_t>(slot);
      answers[slot] = session_->Send(key_, TensorGroup(), about_slot);
    }
  }
};

// Prefill leases scattered blocks and sends the ticket. Decode reads them into scattered blocks of
// its own, which releases them.
class KvEndpoint : public FlowEndpoint {
 public:
  KvEndpoint(const Flow& flow, const Assignment& assignment, int gpu)
      : FlowEndpoint(flow, assignment, gpu) {
    std::vector<int64_t> all(2 * flow.bytes / flow.block_size);
    const auto half = std::ssize(all) / 2;
    std::iota(all.begin(), all.end(), 0);
    std::mt19937 random(1);  // Both ends choose the same.
    std::shuffle(all.begin(), all.end(), random);
    leased_ = {std::vector(all.begin(), all.begin() + half),
               std::vector(all.begin() + half, all.end())};
    std::shuffle(all.begin(), all.end(), random);
    blocks_.local_index.emplace(all.begin(), all.begin() + half);

    TensorView cache = buffers_.View(0);
    cache.shape = {2 * half, static_cast<int64_t>(flow.block_size)};
    layers_ = {{"cache", cache}};
  }

 private:
  void Expose() override {
    if (!is_caller_) return;
    buffers_.Write(0, 0, Coverage::kEveryByte);
    pool_ = Checked(session_->Expose(name_, layers_));
  }

  Coroutine Call() override {
    SendOptions with_ticket = to_;
    const LeaseOptions long_enough{.ttl = absl::Hours(1)};
    for (uint64_t begun = 0; WantsMore(begun, Now()); ++begun) {
      const Instant start = Now();
      const BlockLease lease = Checked(pool_.value().Lease(leased_[++number_ % 2], long_enough));
      with_ticket.meta = lease.ticket();
      const Future<void> sent = session_->Send(key_, TensorGroup(), with_ticket);
      const Future<Message> read = session_->Recv(key_, from_);
      co_yield read;
      Check(read.Wait().status());
      const Future<LeaseEnd> returned = lease.Returned();
      co_yield returned;
      if (Checked(returned.Wait()) != LeaseEnd::kReleased)
        Check(absl::AbortedError("a lease ended before it was read"));
      RecordLatency(Now() - start);
    }
    const Future<void> end = EndPass();
    co_yield end;
    Check(end.Wait());
  }

  Coroutine Respond() override {
    const RemotePool remote = Checked(session_->Open(name_, peer_));
    while (true) {
      const Future<Message> next = session_->Recv(key_, from_);
      co_yield next;
      const std::optional<Message> request = WaitForMessage(next);
      if (!request) co_return;
      blocks_.ticket = request->meta;
      const Future<void> read = remote.Read(blocks_, layers_);
      co_yield read;
      Check(read.Wait());
      const Future<void> answer = session_->Send(key_, TensorGroup(), to_);
      buffers_.VerifyBlocks(coverage_, leased_[++number_ % 2], blocks_.local_index.value());
      co_yield answer;
      Check(answer.Wait());
    }
  }

  std::array<std::vector<int64_t>, 2> leased_;  // In turn, so that every block changes.
  Blocks blocks_;
  TensorGroup layers_;
  std::optional<Pool> pool_;
};

// A trainer publishes version after version, and retires each once its reader has it.
class WeightsEndpoint : public FlowEndpoint {
 public:
  WeightsEndpoint(const Flow& flow, const Assignment& assignment, int gpu)
      : FlowEndpoint(flow, assignment, gpu) {
    constexpr uint64_t kTensorSize = 1 << 20;
    for (uint64_t at = 0; at == 0 || at < flow.bytes; at += kTensorSize) {
      TensorView tensor = buffers_.View(0);
      tensor.data = static_cast<std::byte*>(tensor.data) + at;
      tensor.shape = {static_cast<int64_t>(std::min(kTensorSize, flow.bytes - at))};
      shards_.emplace_back(absl::StrCat("layers.", at / kTensorSize, ".weight"), tensor);
    }
  }

 private:
  Coroutine Call() override {
    PublishOptions options{.copy = false};
    for (uint64_t begun = 0; WantsMore(begun, Now()); ++begun) {
      buffers_.Write(0, ++number_, coverage_);
      options.version = static_cast<int64_t>(number_);
      const Instant start = Now();
      const Publication publication = Checked(session_->Publish(name_, shards_, options));
      const Future<void> sent = session_->Send(key_, TensorGroup(), to_);
      const Future<Message> fetched = session_->Recv(key_, from_);
      co_yield fetched;
      Check(fetched.Wait().status());
      RecordLatency(Now() - start);
      publication.Retire();
    }
    const Future<void> end = EndPass();
    co_yield end;
    Check(end.Wait());
  }

  Coroutine Respond() override {
    FetchOptions options{.delta = false};
    while (true) {
      const Future<Message> next = session_->Recv(key_, from_);
      co_yield next;
      if (!WaitForMessage(next)) co_return;
      options.version = static_cast<int64_t>(++number_);
      const Future<Fetched> fetch = session_->Fetch(name_, shards_, options);
      co_yield fetch;
      Check(fetch.Wait().status());
      const Future<void> answer = session_->Send(key_, TensorGroup(), to_);
      buffers_.Verify(0, number_, coverage_);
      co_yield answer;
      Check(answer.Wait());
    }
  }

  ShardGroup shards_;
};

}  // namespace

std::unique_ptr<FlowEndpoint> FlowEndpoint::Make(const Flow& flow, const Assignment& assignment,
                                                 int gpu) {
  const bool has_blocks = flow.block_size > 0 && flow.block_size % 8 == 0 && flow.bytes > 0 &&
                          flow.bytes % flow.block_size == 0;
  if (flow.window < 1 || (flow.work == Workload::kKv ? !has_blocks : flow.block_size != 0))
    Check(Invalid("the request's window or block size is wrong"));
  switch (flow.work) {
    case Workload::kSend:
      return std::make_unique<SendEndpoint>(flow, assignment, gpu);
    case Workload::kPingPong:
      return std::make_unique<PingPongEndpoint>(flow, assignment, gpu);
    case Workload::kRead:
      return std::make_unique<ReadEndpoint>(flow, assignment, gpu);
    case Workload::kWrite:
      return std::make_unique<WriteEndpoint>(flow, assignment, gpu);
    case Workload::kKv:
      return std::make_unique<KvEndpoint>(flow, assignment, gpu);
    case Workload::kWeights:
      return std::make_unique<WeightsEndpoint>(flow, assignment, gpu);
  }
  throw StatusError(absl::UnimplementedError("this worker's release does not know that --op"));
}

}  // namespace tensorferry::bench
