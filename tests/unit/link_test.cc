// The link protocol without a network: the test plays the peer, frame by frame.

#include "dataplane/link/link.h"

#include <list>

#include "tests/support/data.h"
#include "tests/support/matchers.h"
#include "tests/support/queue_reader.h"

namespace tensorferry {
namespace {

using enum FrameType;
using testing::ElementsAre;

constexpr size_t kBudget = 8192;

class RecordingConnection : public Connection {
 public:
  size_t max_send_size() const override { return 100; }
  bool busy() const override { return is_busy; }
  void SendPacket(Bytes packet) override {
    splitter_.Feed(packet, [this](const FrameHeader& header, Bytes /*body*/) {
      frames.push_back(FrameType{header.type});
      return true;
    });
  }
  void SendChunk(const ChunkHeader& header, Bytes /*data*/) override {
    chunk_offsets.push_back(header.offset);
    is_busy = stalls;
  }
  void Close(std::function<void()> released) override {
    listener_.reset();
    release = std::move(released);
  }
  RemoteReader* reader() override { return &reader_; }

  std::function<void()> release;
  bool stalls = false;
  bool is_busy = false;
  std::vector<FrameType> frames;
  std::vector<uint64_t> chunk_offsets;

 private:
  FrameSplitter splitter_;
  QueueReader reader_;
};

struct Sent : OutgoingMessage {
  explicit Sent(Data& data) {
    envelope.tensors.push_back({"", DType::kUInt8, {std::ssize(data)}});
    payload.Append(Must(StridedBytes::From(View(data), Access::kWrite)));
  }
  void OnSent(const absl::Status& status, bool /*may_have_arrived*/) override {
    outcomes.push_back(status);
  }

  std::vector<absl::Status> outcomes;
};

class LinkProtocol : public testing::Test, public LinkObserver, public Inbox {
 protected:
  LinkProtocol() {
    engine_.Stop();  // Only the test moves things.
    const ProgressEngine::Lock lock(engine_);
    link_ = std::make_shared<Link>(engine_, *this, PeerAddress{"b", 2, ""},
                                   LinkSettings{16, kBudget, std::chrono::hours(1)});
    link_->Up(connection_, {}, kBudget);
    channel_ = link_->OpenChannel({});
    FrameWriter(from_peer_, kOpen, 0).Put(ChannelRoute());
  }
  ~LinkProtocol() override {
    Do([&] { link_->Fail(absl::CancelledError()); });
    Do(std::exchange(connection_->release, nullptr));
  }

  template <typename Action>
  void Do(const Action& action) {
    const ProgressEngine::Lock lock(engine_);
    action();
    engine_.Drain();
  }

  FrameWriter Peer(FrameType type) { return {from_peer_, type, 0}; }
  void PeerSends(Form form, const Sent& message) {
    FrameWriter frame = Peer(kMessage);
    message.envelope.Write(frame.Put(form));
    if (form == Form::kEager) message.payload.Pack(0, frame.Extend(message.payload.size()));
  }
  // Hands over what the peer wrote, a few bytes at a time.
  void Deliver() {
    Do([&] {
      for (Bytes rest = from_peer_.bytes(); !rest.empty();
           rest = rest.subspan(std::min<size_t>(7, rest.size()))) {
        link_->OnPacket(rest.first(std::min<size_t>(7, rest.size())));
      }
    });
    from_peer_.clear();
  }

  void OnLinkUp(Link&) override {}
  void OnLinkFailed(Link&, const absl::Status& status) override { failure_ = status; }
  void OnChannelOpened(std::shared_ptr<ReceiveChannel> channel) override { channel->Attach(*this); }
  bool IsWaitingFor(const Link&) const override { return false; }
  void OnArrival(std::unique_ptr<IncomingMessage> arrival) override {
    arrivals_.push_back(std::move(arrival));
  }
  void OnReceived(IncomingMessage&) override { ++landed_; }
  void OnWithdrawn(IncomingMessage&, const absl::Status&) override {}
  void OnReceiveFailed(IncomingMessage&, const absl::Status&) override {}
  void OnSenderBlocked() override {}
  void OnSenderClosed(const absl::Status&) override {}

  Data small_ = Pattern(8, 1);
  Data large_ = Pattern(250, 2);
  Sent eager_{small_};
  Sent announced_{large_};
  ProgressEngine engine_;
  std::shared_ptr<RecordingConnection> connection_ = std::make_shared<RecordingConnection>();
  std::shared_ptr<Link> link_;
  std::shared_ptr<SendChannel> channel_;
  ByteBuffer from_peer_;
  std::vector<std::unique_ptr<IncomingMessage>> arrivals_;
  int landed_ = 0;
  absl::Status failure_;
};

TEST_F(LinkProtocol, RepeatedAndStaleAnswersFinishASendOnce) {
  Do([&] { channel_->Send(eager_); });
  Peer(kReceived).Put<uint64_t>(0);
  Peer(kPull).Put<uint64_t>(9).Put<uint32_t>(1).Put(PullOptions()).Put<uint32_t>(0);
  Deliver();
  EXPECT_TRUE(eager_.outcomes.empty());
  for (int i = 0; i < 2; ++i) Peer(kAck).Put<uint64_t>(1).Put<uint64_t>(0);
  Deliver();
  EXPECT_THAT(eager_.outcomes, ElementsAre(absl::OkStatus()));
  EXPECT_OK(failure_);
}

TEST_F(LinkProtocol, AcknowledgingWhatWasNeverSentFailsTheLink) {
  Do([&] { channel_->Send(eager_); });
  Peer(kAck).Put<uint64_t>(2).Put<uint64_t>(0);
  Deliver();
  EXPECT_THAT(eager_.outcomes, ElementsAre(Fails(kDataLoss, "b sent data that breaks")));
}

TEST_F(LinkProtocol, WithdrawnSendKeepsItsBufferUntilTheConnectionLetsGo) {
  connection_->stalls = true;
  Do([&] { channel_->Send(announced_); });
  Peer(kPull).Put<uint64_t>(0).Put<uint32_t>(1).Put(PullOptions()).Put<uint32_t>(0);
  Deliver();
  Do([&] { channel_->Withdraw(announced_, absl::CancelledError(), absl::AbortedError("")); });
  EXPECT_TRUE(announced_.outcomes.empty());
  connection_->is_busy = false;
  Do([&] { link_->OnSendDone(); });
  EXPECT_THAT(announced_.outcomes, ElementsAre(Fails(kCancelled)));
  EXPECT_THAT(connection_->chunk_offsets, ElementsAre(0));
  EXPECT_THAT(connection_->frames, ElementsAre(kOpen, kMessage, kWithdraw));
}

TEST_F(LinkProtocol, GrantedBufferOfAFailedLinkIsKeptUntilTheConnectionHasClosed) {
  Data data = Pattern(kMinDirectRun, 3);
  Sent message(data);
  Do([&] { channel_->Send(message); });
  const PullOptions options{.readers = BitOf(ReadMechanism::kTransport)};
  Peer(kPull).Put<uint64_t>(0).Put<uint32_t>(1).Put(options).Put<uint32_t>(0);
  Deliver();
  ASSERT_THAT(connection_->chunk_offsets, ElementsAre(0));
  Do([&] { link_->Fail(absl::UnavailableError("lost")); });
  EXPECT_THAT(failure_, Fails(kUnavailable));
  EXPECT_TRUE(message.outcomes.empty());
  Do(connection_->release);
  EXPECT_THAT(message.outcomes, ElementsAre(Fails(kUnavailable, "lost")));
}

TEST_F(LinkProtocol, GrantForAReaderThatTheLinkLacksFailsIt) {
  Data out(large_.size());
  const Sent destination(out);
  PeerSends(Form::kAnnounced, announced_);
  Deliver();
  std::array<std::byte, 16> grant = {static_cast<std::byte>(ReadMechanism::kCudaIpc)};
  Do([&] {
    arrivals_.at(0)->Pull(destination.payload);
    link_->OnChunk({.attempt = 1, .granted = 100}, grant);
  });
  EXPECT_THAT(failure_, Fails(kDataLoss));
}

TEST_F(LinkProtocol, BacklogOfSmallMessagesDoesNotStarveALargeOne) {
  Do([&] { channel_->Send(announced_); });
  connection_->stalls = true;
  Peer(kPull).Put<uint64_t>(0).Put<uint32_t>(1).Put(PullOptions()).Put<uint32_t>(0);
  Deliver();
  std::list<Sent> backlog;
  Do([&] {
    for (int i = 0; i < 10; ++i) channel_->Send(backlog.emplace_back(small_));
    connection_->is_busy = false;
    link_->OnSendDone();
  });
  EXPECT_THAT(connection_->chunk_offsets, ElementsAre(0, 100));
  EXPECT_THAT(std::count(connection_->frames.begin(), connection_->frames.end(), kMessage),
              testing::AllOf(testing::Gt(1), testing::Lt(11)));
  Do([&] { link_->Fail(absl::CancelledError()); });
}

TEST_F(LinkProtocol, SmallerMessageTakesTurnsWithAHugeOneAndEqualOnesGoInOrder) {
  Data data = Pattern(10'000, 3);
  Sent huge(data);
  Sent second(large_);
  Do([&] {
    for (Sent* message : {&huge, &announced_, &second}) channel_->Send(*message);
  });
  for (uint64_t sequence : {0, 1, 2})
    Peer(kPull).Put(sequence).Put<uint32_t>(1).Put(PullOptions()).Put<uint32_t>(0);
  Deliver();
  connection_->chunk_offsets.resize(12);
  EXPECT_THAT(connection_->chunk_offsets,
              ElementsAre(0, 0, 100, 100, 200, 200, 0, 300, 100, 400, 200, 500));
  Do([&] { link_->Fail(absl::CancelledError()); });
}

TEST_F(LinkProtocol, ChunksOfAnEarlierPullAreDropped) {
  Data out(large_.size());
  const Sent destination(out);
  const Bytes bytes = std::as_bytes(std::span(large_));
  PeerSends(Form::kAnnounced, announced_);
  Deliver();
  Do([&] {
    arrivals_.at(0)->Pull(destination.payload);
    arrivals_[0]->Unpull();
    link_->OnChunk({.attempt = 1}, bytes.first(100));
    arrivals_[0]->Pull(destination.payload);
    link_->OnChunk({.attempt = 1, .offset = 100}, bytes.subspan(100));
  });
  EXPECT_EQ(out, Data(large_.size()));
  Do([&] { link_->OnChunk({.attempt = 2}, bytes); });
  EXPECT_EQ(out, large_);
  EXPECT_EQ(landed_, 1);
}

TEST_F(LinkProtocol, ChunkOutOfPlaceFailsTheLinkAndWritesNothing) {
  Data out(large_.size());
  const Sent destination(out);
  PeerSends(Form::kAnnounced, announced_);
  Deliver();
  Do([&] {
    arrivals_.at(0)->Pull(destination.payload);
    link_->OnChunk({.attempt = 1, .offset = 200}, std::as_bytes(std::span(large_)));
  });
  EXPECT_THAT(failure_, Fails(kDataLoss));
  EXPECT_EQ(out, Data(large_.size()));
}

TEST_F(LinkProtocol, SenderThatIgnoresItsCreditIsCutOff) {
  for (int i = 0; i < 100; ++i) PeerSends(Form::kEager, eager_);
  Deliver();
  EXPECT_THAT(failure_, Fails(kDataLoss));
  EXPECT_LT(arrivals_.size(), 20);
}

TEST_F(LinkProtocol, TruncatedMessageFailsTheLink) {
  {
    FrameWriter frame = Peer(kMessage);
    announced_.envelope.Write(frame.Put(Form::kEager));
  }
  Deliver();
  EXPECT_THAT(failure_, Fails(kDataLoss));
  EXPECT_TRUE(arrivals_.empty());
}

}  // namespace
}  // namespace tensorferry
