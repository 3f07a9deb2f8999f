#include "dataplane/backends/socket/record_channel.h"

#include <sys/epoll.h>

#include "base/status.h"

namespace tensorferry {
namespace {

// Besides those of the connection's timer. It bounds what the peer keeps.
constexpr size_t kAcknowledgeEvery = 256 << 10;

}  // namespace

class RecordChannel::Socket : public EventLoop::Handler {
 public:
  Socket(RecordChannel& channel, size_t route, std::unique_ptr<TlsSocket> socket)
      : channel_(channel), route_(route), socket_(std::move(socket)) {}

  const TlsSocket& get() const { return *socket_; }
  bool busy() const { return socket_->has_unsent() || !write_failure_.ok(); }
  absl::Status Watch() {
    return loop().Watch(*this, socket_->fd(), busy() ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }
  void Close() {
    loop().Forget(*this);
    socket_.reset();
  }

  // A failure is reported from a poll, after what the peer sent before it.
  void Write(Bytes head, Bytes body) {
    if (write_failure_.ok()) write_failure_ = socket_->Send(head, body);
    if (busy()) Watch().IgnoreError();
  }

  void OnReady(uint32_t events) override {
    channel_.loops_.engine().AssertLocked();
    absl::StatusOr<bool> read_any = (events & ~EPOLLOUT) != 0 ? Read() : false;
    if (socket_ != nullptr && read_any.ok() && (events & EPOLLOUT) != 0) {
      const absl::Status flushed = Flush();
      if (!*read_any && !flushed.ok()) read_any = flushed;
    }
    if (socket_ != nullptr && !read_any.ok())
      channel_.delegate_.OnSocketFailed(route_, read_any.status());
  }

  std::optional<bool> TryToRead() override {
    channel_.loops_.engine().AssertLocked();
    if (busy()) return std::nullopt;
    const absl::StatusOr<bool> read_any = Read();
    if (socket_ != nullptr && !read_any.ok())
      channel_.delegate_.OnSocketFailed(route_, read_any.status());
    return read_any.value_or(true);
  }

 private:
  EventLoop& loop() const { return *channel_.loops_.under_lock(); }

  absl::StatusOr<bool> Read() REQUIRES_ENGINE {
    const MutableBytes scratch = channel_.loops_.scratch();
    const auto handle = [this](const RecordHeader& header, Bytes body) {
      channel_.loops_.engine().AssertLocked();
      return socket_ == nullptr || channel_.OnRecord(header, body);
    };
    bool any = false;
    for (; socket_ != nullptr; any = true) {
      FERRY_ASSIGN_OR_RETURN(const size_t size, socket_->Read(scratch, /*only_buffered=*/any));
      if (size == 0) break;
      if (!splitter_.Feed(scratch.first(size), handle))
        return absl::DataLossError("it sent data that breaks the link protocol");
    }
    splitter_.ReleaseMemory();  // The link may now stay idle.
    return any;
  }

  absl::Status Flush() REQUIRES_ENGINE {
    FERRY_RETURN_IF_ERROR(write_failure_);
    FERRY_ASSIGN_OR_RETURN(const bool flushed, socket_->Flush());
    if (flushed && channel_.sending_on_ == this) channel_.delegate_.OnWritable();
    return Watch();
  }

  RecordChannel& channel_;
  const size_t route_;
  std::unique_ptr<TlsSocket> socket_;  // Null once closed, after which the channel may be gone.
  RecordSplitter splitter_;
  absl::Status write_failure_;
};

absl::Status RecordChannel::Attach(size_t route, std::unique_ptr<TlsSocket> socket) {
  const auto added = std::make_shared<Socket>(*this, route, std::move(socket));
  FERRY_RETURN_IF_ERROR(added->Watch());
  sockets_[route] = added;
  if (received_ > 0) Acknowledge();  // The last one may have been lost with its route.
  if (sending_on_ == nullptr) SwitchTo(added.get());
  return absl::OkStatus();
}

void RecordChannel::Detach(size_t route) {
  const auto removed = sockets_.extract(route);
  if (removed.empty()) return;
  removed.mapped()->get().Abort();  // Or the kernel would go on trying the route for minutes.
  removed.mapped()->Close();
  if (sending_on_ != removed.mapped().get()) return;
  SwitchTo(sockets_.empty() ? nullptr : sockets_.begin()->second.get());
}

void RecordChannel::DetachAll() {
  sending_on_ = nullptr;
  for (const auto& [route, socket] : std::exchange(sockets_, {})) socket->Close();
  kept_.clear();
}

void RecordChannel::SwitchTo(Socket* socket) {
  sending_on_ = socket;
  if (socket == nullptr) return;
  for (const ByteBuffer& record : kept_) socket->Write(record.bytes(), {});
  if (!busy()) delegate_.OnWritable();
}

const TlsSocket* RecordChannel::socket(size_t route) const {
  const auto found = sockets_.find(route);
  return found != sockets_.end() ? &found->second->get() : nullptr;
}

bool RecordChannel::busy() const { return sending_on_ == nullptr || sending_on_->busy(); }

void RecordChannel::Send(RecordType type, Bytes head, Bytes body) {
  std::array<std::byte, sizeof(RecordHeader) + sizeof(ChunkHeader)> room;
  const RecordHeader header{static_cast<uint32_t>(head.size() + body.size()), type, sent_++};
  const Bytes start(
      room.begin(),
      std::ranges::copy(head, std::ranges::copy(BytesOfValue(header), room.begin()).out).out);
  if (sending_on_ != nullptr) sending_on_->Write(start, body);
  if (!resends_) return;
  const MutableBytes copy = kept_.emplace_back().Extend(start.size() + body.size());
  std::copy(body.begin(), body.end(), std::copy(start.begin(), start.end(), copy.begin()));
  delegate_.OnActive();
}

void RecordChannel::Acknowledge() {
  const RecordHeader header{0, RecordType::kAck, received_};
  for (const auto& [route, socket] : sockets_) {
    // Those that only show that a route works must not pile up behind a peer that does not read.
    if (unacknowledged_bytes_ > 0 || !socket->busy()) socket->Write(BytesOfValue(header), {});
  }
  unacknowledged_bytes_ = 0;
}

bool RecordChannel::OnRecord(const RecordHeader& header, Bytes body) {
  if (header.type == RecordType::kAck) {
    if (header.number > sent_) return false;
    while (kept_.size() > sent_ - header.number) kept_.pop_front();
    return true;
  }
  if (header.number > received_) return false;
  const bool is_new = header.number == received_;  // Or it came over another route already.
  received_ += is_new ? 1 : 0;
  if (resends_) {
    unacknowledged_bytes_ += sizeof(header) + body.size();
    unacknowledged_bytes_ >= kAcknowledgeEvery ? Acknowledge() : delegate_.OnActive();
  }
  return !is_new || delegate_.OnRecord(header.type, body);
}

}  // namespace tensorferry
