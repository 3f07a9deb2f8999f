// What the two ends of a flow do, for each kind of work.

#include <numeric>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "base/status.h"
#include "perf/bench/flow_end.h"

namespace tensorferry::bench {
namespace {

// Keeps a transfer in flight from each slot.
class Windowed : public FlowEnd {
 public:
  using FlowEnd::FlowEnd;

 protected:
  virtual Future<void> Begin(size_t slot) = 0;
  // The slot is used again once the result is done.
  virtual std::optional<Future<Message>> Conclude(size_t /*slot*/) { return std::nullopt; }

  Routine Call() override {
    const size_t window = slots_.size();
    std::vector<Future<void>> transfers(window);
    std::vector<Instant> started(window);
    Instant now = Now();
    for (uint64_t begun = 0, done = 0; done < begun || Continues(begun, now);) {
      if (begun - done < window && Continues(begun, now)) {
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
      Count(now - started[slot]);
      if (const std::optional<Future<Message>> answer = Conclude(slot)) {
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

class Send : public Windowed {
 public:
  using Windowed::Windowed;

 private:
  Future<void> Begin(size_t slot) override {
    slots_.Write(slot, ++number_, coverage_);
    return session_->Send(key_, slots_.View(slot), to_);
  }

  Routine Respond() override {
    std::vector<Future<Message>> receives(slots_.size());
    for (size_t slot = 0; slot < slots_.size(); ++slot)
      receives[slot] = session_->Recv(key_, slots_.View(slot), from_);
    for (size_t slot = 0;; slot = (slot + 1) % slots_.size()) {
      co_yield receives[slot];
      if (!Take(receives[slot])) co_return;
      slots_.Verify(slot, ++number_, coverage_);
      receives[slot] = session_->Recv(key_, slots_.View(slot), from_);
    }
  }
};

class PingPong : public FlowEnd {
 public:
  using FlowEnd::FlowEnd;

 private:
  Routine Call() override {
    Future<void> ping;
    Future<Message> pong;
    Instant now = Now();
    for (uint64_t begun = 0; Continues(begun, now); ++begun) {
      slots_.Write(0, ++number_, coverage_);
      ping = session_->Send(key_, slots_.View(0), to_);
      pong = session_->Recv(key_, slots_.View(1), from_);
      co_yield ping;
      Check(ping.Wait());
      co_yield pong;
      Check(pong.Wait().status());
      slots_.Verify(1, number_, coverage_);
      const Instant before = std::exchange(now, Now());
      Count(now - before, /*messages=*/2);
    }
    const Future<void> end = EndPass();
    co_yield end;
    Check(end.Wait());
  }

  // The next receive is posted while the answer travels.
  Routine Respond() override {
    Future<Message> ping = session_->Recv(key_, slots_.View(0), from_);
    for (size_t slot = 0;; slot ^= 1) {
      co_yield ping;
      if (!Take(ping)) co_return;
      const Future<void> pong = session_->Send(key_, slots_.View(slot), to_);
      ping = session_->Recv(key_, slots_.View(slot ^ 1), from_);
      co_yield pong;
      Check(pong.Wait());
    }
  }
};

// The responder exposes its slots, each as a layer of one block.
class OnPool : public Windowed {
 public:
  using Windowed::Windowed;

 protected:
  std::pair<std::string, TensorView> Layer(size_t layer, size_t slot) const {
    TensorView view = slots_.View(slot);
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
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      slots_.Write(slot, flow_.work == Work::kRead ? slot : 0, Coverage::kEveryByte);
      layers.push_back(Layer(slot, slot));
    }
    pool_ = Checked(session_->Expose(name_, layers, {.writable = true}));
  }

  std::optional<Pool> pool_;
  std::optional<RemotePool> remote_;
};

class Read : public OnPool {
 public:
  using OnPool::OnPool;

 private:
  // Each slot reads the owner's two in turn, so that its stamps change.
  Future<void> Begin(size_t slot) override {
    turns_[slot] ^= 1;
    return remote().Read(one_block_, {Layer(turns_[slot], slot)});
  }

  std::optional<Future<Message>> Conclude(size_t slot) override {
    slots_.Verify(slot, turns_[slot], coverage_);
    return std::nullopt;
  }

  Routine Respond() override {
    RecvOptions until_the_end = from_;
    until_the_end.timeout = absl::InfiniteDuration();  // The reader has the deadlines.
    const Future<Message> end = session_->Recv(key_, until_the_end);
    co_yield end;
    Take(end);
  }

  std::vector<size_t> turns_ = std::vector<size_t>(slots_.size());
};

// The owner checks each write before its block is written again.
class Write : public OnPool {
 public:
  using OnPool::OnPool;

 private:
  Future<void> Begin(size_t slot) override {
    slots_.Write(slot, ++number_, coverage_);
    return remote().Write(one_block_, {Layer(slot, slot)},
                          {.notice = key_, .meta = absl::StrCat(number_ * slots_.size() + slot)});
  }

  std::optional<Future<Message>> Conclude(size_t slot) override {
    return session_->Recv(key_, {.source = peer_, .step = static_cast<int64_t>(slot)});
  }

  Routine Respond() override {
    std::vector<Future<void>> answers(slots_.size());
    SendOptions about_slot = to_;
    while (true) {
      const Future<Message> next = session_->Recv(key_, from_);
      co_yield next;
      const std::optional<Message> notice = Take(next);
      uint64_t both = 0;
      if (!notice) co_return;
      if (!absl::SimpleAtoi(notice->meta, &both)) Check(absl::DataLossError("a notice is wrong"));
      const size_t slot = both % slots_.size();
      slots_.Verify(slot, both / slots_.size(), coverage_);
      co_yield answers[slot];
      about_slot.step = static_cast<int64_t>(slot);
      answers[slot] = session_->Send(key_, TensorGroup(), about_slot);
    }
  }
};

// Prefill leases scattered blocks and sends the ticket. Decode reads them into scattered blocks of
// its own, which releases them.
class Kv : public FlowEnd {
 public:
  Kv(const Flow& flow, const Assignment& assignment, int gpu) : FlowEnd(flow, assignment, gpu) {
    std::vector<int64_t> all(2 * flow.bytes / flow.block_size);
    const auto half = std::ssize(all) / 2;
    std::iota(all.begin(), all.end(), 0);
    std::mt19937 random(1);  // Both ends choose the same.
    std::shuffle(all.begin(), all.end(), random);
    leased_ = {std::vector(all.begin(), all.begin() + half),
               std::vector(all.begin() + half, all.end())};
    std::shuffle(all.begin(), all.end(), random);
    blocks_.local_index.emplace(all.begin(), all.begin() + half);

    TensorView cache = slots_.View(0);
    cache.shape = {2 * half, static_cast<int64_t>(flow.block_size)};
    layers_ = {{"cache", cache}};
  }

 private:
  void Expose() override {
    if (!is_caller_) return;
    slots_.Write(0, 0, Coverage::kEveryByte);
    pool_ = Checked(session_->Expose(name_, layers_));
  }

  Routine Call() override {
    SendOptions with_ticket = to_;
    const LeaseOptions long_enough{.ttl = absl::Hours(1)};
    for (uint64_t begun = 0; Continues(begun, Now()); ++begun) {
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
      Count(Now() - start);
    }
    const Future<void> end = EndPass();
    co_yield end;
    Check(end.Wait());
  }

  Routine Respond() override {
    const RemotePool remote = Checked(session_->Open(name_, peer_));
    while (true) {
      const Future<Message> next = session_->Recv(key_, from_);
      co_yield next;
      const std::optional<Message> request = Take(next);
      if (!request) co_return;
      blocks_.ticket = request->meta;
      const Future<void> read = remote.Read(blocks_, layers_);
      co_yield read;
      Check(read.Wait());
      const Future<void> answer = session_->Send(key_, TensorGroup(), to_);
      slots_.VerifyBlocks(coverage_, leased_[++number_ % 2], blocks_.local_index.value());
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
class Weights : public FlowEnd {
 public:
  Weights(const Flow& flow, const Assignment& assignment, int gpu)
      : FlowEnd(flow, assignment, gpu) {
    constexpr uint64_t kTensorSize = 1 << 20;
    for (uint64_t at = 0; at == 0 || at < flow.bytes; at += kTensorSize) {
      TensorView tensor = slots_.View(0);
      tensor.data = static_cast<std::byte*>(tensor.data) + at;
      tensor.shape = {static_cast<int64_t>(std::min(kTensorSize, flow.bytes - at))};
      shards_.emplace_back(absl::StrCat("layers.", at / kTensorSize, ".weight"), tensor);
    }
  }

 private:
  Routine Call() override {
    PublishOptions options{.copy = false};
    for (uint64_t begun = 0; Continues(begun, Now()); ++begun) {
      slots_.Write(0, ++number_, coverage_);
      options.version = static_cast<int64_t>(number_);
      const Instant start = Now();
      const Publication publication = Checked(session_->Publish(name_, shards_, options));
      const Future<void> sent = session_->Send(key_, TensorGroup(), to_);
      const Future<Message> fetched = session_->Recv(key_, from_);
      co_yield fetched;
      Check(fetched.Wait().status());
      Count(Now() - start);
      publication.Retire();
    }
    const Future<void> end = EndPass();
    co_yield end;
    Check(end.Wait());
  }

  Routine Respond() override {
    FetchOptions options;
    while (true) {
      const Future<Message> next = session_->Recv(key_, from_);
      co_yield next;
      if (!Take(next)) co_return;
      options.version = static_cast<int64_t>(++number_);
      const Future<Fetched> fetch = session_->Fetch(name_, shards_, options);
      co_yield fetch;
      Check(fetch.Wait().status());
      const Future<void> answer = session_->Send(key_, TensorGroup(), to_);
      slots_.Verify(0, number_, coverage_);
      co_yield answer;
      Check(answer.Wait());
    }
  }

  ShardGroup shards_;
};

}  // namespace

std::unique_ptr<FlowEnd> FlowEnd::Make(const Flow& flow, const Assignment& assignment, int gpu) {
  const bool has_blocks = flow.block_size > 0 && flow.block_size % 8 == 0 && flow.bytes > 0 &&
                          flow.bytes % flow.block_size == 0;
  if (flow.window < 1 || (flow.work == Work::kKv ? !has_blocks : flow.block_size != 0))
    Check(Invalid("the request's window or block size is wrong"));
  switch (flow.work) {
    case Work::kSend:
      return std::make_unique<Send>(flow, assignment, gpu);
    case Work::kPingPong:
      return std::make_unique<PingPong>(flow, assignment, gpu);
    case Work::kRead:
      return std::make_unique<Read>(flow, assignment, gpu);
    case Work::kWrite:
      return std::make_unique<Write>(flow, assignment, gpu);
    case Work::kKv:
      return std::make_unique<Kv>(flow, assignment, gpu);
    case Work::kWeights:
      return std::make_unique<Weights>(flow, assignment, gpu);
  }
  throw StatusError(absl::UnimplementedError("this worker's release does not know that --op"));
}

}  // namespace tensorferry::bench
