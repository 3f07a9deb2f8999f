// One end of a link with no network, which keeps all that it sends and receives.
#pragma once

#include <deque>
#include <optional>

#include "dataplane/link/link.h"
#include "tests/support/data.h"
#include "tests/support/queue_reader.h"

namespace tensorferry {

// Each send keeps it busy until Release.
class QueueConnection : public Connection {
 public:
  struct Item {
    std::optional<ChunkHeader> chunk;
    std::vector<std::byte> bytes;
  };

  explicit QueueConnection(bool reads) : reads_(reads) {}

  size_t max_send_size() const override { return 64; }
  RemoteReader* reader() override { return reads_ ? &reads : nullptr; }
  bool busy() const override { return sending_.has_value(); }
  void SendPacket(Bytes packet) override { sending_ = {std::nullopt, packet}; }
  void SendChunk(const ChunkHeader& header, Bytes data) override { sending_ = {header, data}; }
  void Close(std::function<void()> released) override {
    released_ = std::move(released);
    if (!closes_slowly) FinishClosing();
  }
  void FinishClosing() {
    if (released_ == nullptr) return;
    Release();
    while (!reads.idle()) reads.EndOne(/*failed=*/true);
    listener_.reset();
    std::exchange(released_, nullptr)();
  }
  void Deliver(const Item& item) {
    if (listener_ == nullptr || released_ != nullptr) return;
    item.chunk ? listener_->OnChunk(*item.chunk, item.bytes) : listener_->OnPacket(item.bytes);
  }
  void Break() {
    if (listener_ != nullptr) listener_->OnConnectionFailed(absl::UnavailableError("broken"));
  }

  // Only now are the bytes read, so that a buffer that was given back too early shows.
  void Release() {
    const auto sent = std::exchange(sending_, std::nullopt);
    if (!sent) return;
    wire.push_back({sent->first, {sent->second.begin(), sent->second.end()}});
    listener_->OnSendDone();
  }

  std::deque<Item> wire;
  QueueReader reads;
  bool closes_slowly = false;

 private:
  const bool reads_;
  std::function<void()> released_;
  std::optional<std::pair<std::optional<ChunkHeader>, Bytes>> sending_;
};

// Its bytes are Pattern(size, number), and its step is that number.
struct TestMessage : OutgoingMessage {
  TestMessage(size_t size, int64_t number) : data(Pattern(size, number)) {
    envelope.key.step = number;
    envelope.tensors.push_back({"", DType::kUInt8, {std::ssize(data)}});
    payload.Append(*StridedBytes::From(View(data), Access::kRead));
  }
  void OnSent(const absl::Status& outcome, bool perhaps) override {
    ++outcomes;
    status = outcome;
    may_have_arrived = perhaps;
    std::fill(data.begin(), data.end(), 0);
  }

  Data data;
  int outcomes = 0;
  absl::Status status;
  bool may_have_arrived = false;
};

struct Reception {
  static constexpr size_t kMaxSize = 32 << 10;

  void Pull() {
    if (arrival == nullptr || pulled || arrival->envelope.payload_size > kMaxSize) return;
    if (arrival->eager()) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(arrival->bytes().data());
      data.assign(bytes, bytes + arrival->bytes().size());
      return End(/*whole=*/true);
    }
    data.assign(arrival->envelope.payload_size, 0);
    destination = {};
    destination.Append(*StridedBytes::From(View(data), Access::kWrite));
    pulled = true;
    arrival->Pull(destination);
  }
  void End(bool whole) {
    landed = whole;
    std::exchange(arrival, nullptr)->ReleaseDestination([](const absl::Status&) {});
  }

  int64_t number = 0;
  std::unique_ptr<IncomingMessage> arrival;  // Null once it has ended.
  Data data = {};
  Payload destination = {};
  bool pulled = false;
  bool landed = false;
};

class LinkEnd : private LinkObserver, private Inbox, private Reconnector {
 public:
  static constexpr size_t kBudget = 4096;

  // `engine` has been stopped, so that only the test moves things.
  explicit LinkEnd(ProgressEngine& engine, bool reconnects = false)
      : connection(std::make_shared<QueueConnection>(/*reads=*/reconnects)), engine_(engine) {
    Do([&] {
      link = std::make_shared<Link>(engine, static_cast<LinkObserver&>(*this),
                                    PeerAddress{"peer", 2, ""},
                                    LinkSettings{32, kBudget, std::chrono::hours(1)});
      link->Up(connection, {}, kBudget, reconnects ? static_cast<Reconnector*>(this) : nullptr);
      channel = link->OpenChannel({});
    });
  }
  ~LinkEnd() override { Close(); }

  template <typename Action>
  void Do(Action action) {
    const ProgressEngine::Lock lock(engine_);
    action();
    engine_.Drain();
  }
  void Send(size_t size) { channel->Send(sent.emplace_back(size, std::ssize(sent))); }
  void Close() {
    Do([&] { link->Fail(absl::CancelledError("closed")); });
  }

  bool pulls_on_arrival = false;
  std::shared_ptr<QueueConnection> connection;
  std::shared_ptr<Link> link;
  std::shared_ptr<SendChannel> channel;
  std::deque<TestMessage> sent;
  std::deque<Reception> receptions;  // In order of arrival.

 private:
  Reception& Of(const IncomingMessage& arrival) { return receptions[arrival.ticket]; }

  void OnLinkUp(Link&) override {}
  void OnLinkFailed(Link&, const absl::Status&) override {}
  void OnChannelOpened(std::shared_ptr<ReceiveChannel> opened) override { opened->Attach(*this); }
  bool IsWaitingFor(const Link&) const override { return false; }
  void OnArrival(std::unique_ptr<IncomingMessage> arrival) override {
    arrival->KeepBytes();
    arrival->ticket = receptions.size();
    receptions.push_back({arrival->envelope.key.step, std::move(arrival)});
    if (pulls_on_arrival) receptions.back().Pull();
  }
  void OnReceived(IncomingMessage& arrival) override { Of(arrival).End(true); }
  void OnWithdrawn(IncomingMessage& arrival, const absl::Status&) override {
    Of(arrival).End(false);
  }
  void OnReceiveFailed(IncomingMessage& arrival, const absl::Status&) override {
    Of(arrival).End(false);
  }
  void OnSenderBlocked() override {}
  void OnSenderClosed(const absl::Status&) override {}
  void OnDisconnected(const absl::Status&) override {}
  void AskIfAlive() override {}

  ProgressEngine& engine_;
};

}  // namespace tensorferry
