#include "dataplane/link/link.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/mapped/copy_threads.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// An acknowledgement of its own doubles the system calls of a request and its reply. It waits for
// the reply only after this many replies in a row came this quickly.
constexpr int kQuickRepliesToTrust = 4;
constexpr Nanos kQuickReply = 50us;  // Time enough for a Python program.
constexpr size_t kMaxBacklog = 16 << 20;
// After sending this much, the link lets the engine poll, so that incoming frames get their turn.
constexpr size_t kBytesPerTurn = 1 << 20;

// Listens to a connection that its link has given up.
class DeafListener : public Connection::Listener {
  void OnPacket(Bytes /*packet*/) override {}
  void OnChunk(const ChunkHeader& /*header*/, Bytes /*data*/) override {}
  void OnSendDone() override {}
  void OnConnectionFailed(const absl::Status& /*status*/) override {}
};

}  // namespace

Link::Link(ProgressEngine& engine, LinkObserver& observer, PeerAddress peer,
           const LinkSettings& settings)
    : engine_(engine),
      observer_(observer),
      peer_(std::move(peer)),
      settings_(settings),
      path_(engine, peer_.name, settings.allow_staging, ipc_exporter_, mapped_exporter_),
      liveness_(engine, *this, settings.peer_timeout) {}

std::shared_ptr<SendChannel> Link::OpenChannel(const ChannelRoute& route) {
  const uint32_t id = next_channel_++;
  auto channel = send_channels_[id] = std::make_shared<SendChannel>(*this, id, route);
  if (is_up()) channel->OnLinkUp();
  return channel;
}

void Link::RemoveSendChannel(uint32_t id) {
  engine_.Retire(std::move(send_channels_.extract(id).mapped()));
}

void Link::RemoveReceiveChannel(uint32_t id) {
  engine_.Retire(std::move(receive_channels_.extract(id).mapped()));
}

void Link::Adopt(std::shared_ptr<Connection> connection, Path path) {
  RemoteReader* cuda_ipc = path.gpu == GpuPath::kCudaIpc ? &ipc_reader_ : nullptr;
  RemoteReader* mapped = path.transport == Transport::kShm ? &mapped_reader_ : nullptr;
  path_.Open(std::move(path), {connection->reader(), cuda_ipc, mapped});
  connection_ = std::move(connection);
  connection_->set_listener(shared_from_this());
  packet_size_ = connection_->max_send_size();
  liveness_.NoteHeard();
}

void Link::Up(std::shared_ptr<Connection> connection, Path path, uint64_t peer_budget,
              Reconnector* reconnector) {
  up_ = true;
  reconnector_ = reconnector;
  frames_.set_resumable(reconnector != nullptr);
  peer_budget_ = peer_budget;
  Adopt(std::move(connection), std::move(path));
  for (auto& [id, channel] : send_channels_) channel->OnLinkUp();
  observer_.OnLinkUp(*this);
}

// A connection may fail in the middle of a channel's work, which must see no change until it ends.
void Link::Disconnect() {
  if (!is_connected()) return;
  connection_->set_listener(std::make_shared<DeafListener>());
  pulls_to_void_ = true;
  ++closing_;
  engine_.Defer([self = shared_from_this(), old = std::move(connection_)]() REQUIRES_ENGINE {
    self->VoidPulls();
    old->Close([self]() REQUIRES_ENGINE { self->OnConnectionReleased(); });
  });
}

void Link::VoidPulls() {
  if (!std::exchange(pulls_to_void_, false)) return;
  path_.Close();
  for (const auto& [id, channel] : send_channels_) channel->VoidPulls();
  for (const auto& [id, channel] : receive_channels_) channel->VoidPulls();
}

void Link::OnConnectionReleased() {
  if (--closing_ > 0) return;
  lent_.Revoke();
  if (failed()) return;
  lent_.set_next_grant(FirstGrantOf(generation_));
  frames_.ResumeSending();
  Flush();
}

void Link::Reconnect(std::shared_ptr<Connection> connection, Path path, uint16_t generation) {
  Disconnect();
  VoidPulls();
  generation_ = generation;
  grants_received_ = FirstGrantOf(generation);
  if (closing_ == 0) lent_.set_next_grant(grants_received_);
  frames_.ResumeReceiving();
  Adopt(std::move(connection), std::move(path));
  // A pull that fails at once can end a session, and with it any channel.
  for (const auto& [id, channel] : std::map(receive_channels_)) channel->OnReconnected();
  Flush();
  observer_.OnLinkUp(*this);
}

Path Link::DescribePath() const {
  Path path = path_.report();
  if (is_connected()) connection_->Amend(path);
  return path;
}

PullOptions Link::PullOptionsFor(const Payload& destination, uint8_t refused) {
  const Gpu* gpu = destination.any_gpu();
  PullOptions options{
      .to_gpu = gpu != nullptr,
      .stages = path_.report().gpu == GpuPath::kStaged,
      .maps_virtual = gpu != nullptr && ipc_reader_.maps_virtual(),
      .gathers = gpu != nullptr && gpu->has_kernels(),
      .takes_bulk = carrier() != nullptr && destination.size() > BulkCarrier::kMaxUncarried,
      .generation = generation_};
  for (const ReadMechanism mechanism : kReadMechanisms) {
    RemoteReader* reader = (refused & BitOf(mechanism)) == 0 ? path_.reader(mechanism) : nullptr;
    if (reader != nullptr && reader->Accepts(destination, path_))
      options.readers |= BitOf(mechanism);
  }
  return options;
}

bool Link::ReadsInPlace(const Payload& payload) const {
  return is_connected() && path_.reader(ReadMechanism::kTransport) != nullptr &&
         payload.size() > 0 &&
         (payload.size() >= eager_limit() || payload.any_gpu() != nullptr ||
          payload.RunAt(0).size() >= kMinDirectRun);
}

// Sending.

FrameWriter Link::Write(FrameType type, uint32_t channel, bool may_wait) {
  const bool waits = may_wait && frames_.gathered() < packet_size_;
  waits ? FlushNextRound() : Flush();
  return Append(type, channel);
}

FrameWriter Link::WriteMessage(uint32_t channel, bool may_wait) {
  if (const std::optional<Instant> since = std::exchange(unanswered_since_, std::nullopt)) {
    const bool quick = Now() - *since < kQuickReply;
    quick_replies_ = quick ? std::min(quick_replies_ + 1, kQuickRepliesToTrust) : 0;
  }
  return Write(FrameType::kMessage, channel, may_wait);
}

void Link::QueueAck(uint32_t channel, bool& listed) {
  if (!std::exchange(listed, true)) acks_owed_.push_back(channel);
}

void Link::FlushAck() {
  if (unanswered_since_) quick_replies_ = 0;
  unanswered_since_ = engine_.polled_at();
  // Between ends that spin on shared memory, one costs no system call, and lets a blocked sender
  // post its receive sooner.
  const bool is_cheap = transport() == Transport::kShm && !engine_.has_slept();
  const bool waits = quick_replies_ == kQuickRepliesToTrust && !is_cheap;
  waits ? FlushNextRound() : Flush();
}

void Link::Flush() {
  if (std::exchange(flush_scheduled_, true)) return;
  engine_.Defer([self = shared_from_this()]() REQUIRES_ENGINE {
    self->flush_scheduled_ = false;
    self->Pump();
  });
}

void Link::FlushNextRound() {
  if (std::exchange(next_round_scheduled_, true)) return;
  engine_.NextRound([self = shared_from_this()]() REQUIRES_ENGINE {
    self->next_round_scheduled_ = false;
    self->Pump();
  });
}

void Link::ScheduleChunks(uint32_t channel) {
  if (std::find(streaming_.begin(), streaming_.end(), channel) == streaming_.end()) {
    streaming_.push_back(channel);
  }
  Flush();
}

void Link::ScheduleAllChunks() {
  for (const auto& [id, channel] : send_channels_) {
    if (channel->has_chunks()) ScheduleChunks(id);
  }
}

MemoryOwner Link::CountStagedPiece(const BulkPiece& piece) {
  staged_in_flight_ += piece.size;
  return {piece.memory.get(), [self = shared_from_this(), size = piece.size,
                               memory = piece.memory](void*) REQUIRES_ENGINE {
            const bool was_full = !self->may_send_staged_piece();
            self->staged_in_flight_ -= size;
            if (was_full) self->ScheduleAllChunks();
          }};
}

void Link::Pump() {
  for (size_t total = 0; is_connected() && closing_ == 0;) {
    if (connection_->busy()) return engine_.KeepAwake();
    if (total >= kBytesPerTurn) return FlushNextRound();
    // Frames go first, but a stream of small messages must not starve the large ones.
    std::optional<size_t> size = frame_bytes_in_a_row_ < packet_size_ ? SendPacket() : SendChunk();
    if (!size) size = SendChunk();
    if (!size) size = SendPacket();
    if (!size) return;
    total += *size;
  }
}

std::optional<size_t> Link::SendPacket() {
  if (frames_.between_batches()) {
    for (uint32_t id : acks_owed_) {
      if (auto found = receive_channels_.find(id); found != receive_channels_.end()) {
        found->second->WriteAck();
      }
    }
    acks_owed_.clear();
  }
  const Bytes packet = frames_.NextPacket(packet_size_);
  if (packet.empty()) return std::nullopt;
  frame_bytes_in_a_row_ += packet.size();
  connection_->SendPacket(packet);
  return packet.size();
}

std::optional<size_t> Link::SendChunk() {
  if (!frames_.HasSent(chunks_from_)) return std::nullopt;
  frame_bytes_in_a_row_ = 0;
  Connection& connection = *connection_;  // Sending may disconnect the link.
  for (; !streaming_.empty(); streaming_.pop_front()) {
    const auto found = send_channels_.find(streaming_.front());
    if (found == send_channels_.end()) continue;
    std::shared_ptr<SendChannel> channel = found->second;
    RemoteReader* reader = path_.reader(ReadMechanism::kTransport);
    const bool may_grant = lent_.MayGrant(reader != nullptr && reader->registrar()->limited());
    OutgoingMessage* source = nullptr;
    std::optional<Chunk> chunk = channel->NextChunk(connection, may_grant, scratch_, source);
    // It keeps its turn until a grant is done.
    if (!chunk && !may_grant && channel->has_chunks()) return std::nullopt;
    if (!chunk) continue;
    std::rotate(streaming_.begin(), streaming_.begin() + 1, streaming_.end());
    if (!chunk->mapped) engine_.KeepAwake();
    const bool gives_way =
        chunk->mapped && chunk->header.is_grant() && CopyTakesEveryCore(chunk->header.granted);
    chunk->scattered.size > 0 ? connection.GatherChunk(chunk->header, chunk->scattered)
                              : connection.SendChunk(chunk->header, chunk->data);
    lent_.Add({std::move(channel), source, std::move(chunk->memory),
               chunk->header.is_grant() ? chunk->header.granted : 0, chunk->mapped,
               gives_way ? engine_.PauseSpinning() : SpinPause()},
              connection.busy());
    return chunk->was_slow ? kBytesPerTurn : chunk->size();
  }
  return std::nullopt;
}

void Link::OnSendDone() {
  lent_.OnSendDone();
  Flush();
}

ReclaimGuard Link::Reclaim() {
  if (failed()) return {};
  liveness_.BeginReclaim();
  return ReclaimGuard([self = shared_from_this()]()
                          REQUIRES_ENGINE { self->liveness_.EndReclaim(); });
}

void Link::NoteBulkProgress() {
  engine_.KeepAwake();
  liveness_.NoteBulkProgress();
}

// Receiving.

void Link::PausePeer(bool pause) {
  if (failed() || std::exchange(paused_peer_, pause) == pause) return;
  Write(FrameType::kPause, 0).Put<uint8_t>(pause ? 1 : 0);
}

MemoryOwner Link::CountBacklog(const GpuBuffer& buffer) {
  if ((backlog_ += buffer.bytes.size()) >= kMaxBacklog) PausePeer(true);
  return {buffer.owner.get(), [self = shared_from_this(), buffer](void*) REQUIRES_ENGINE {
            if ((self->backlog_ -= buffer.bytes.size()) <= kMaxBacklog / 2) self->PausePeer(false);
          }};
}

void Link::OnPacket(Bytes packet) {
  liveness_.NoteHeard();
  const auto handle = [this](const FrameHeader& header, Bytes body) {
    engine_.AssertLocked();
    return !failed() && OnFrame(header, FrameReader(body));
  };
  if (!failed() && !frames_.Feed(packet, handle)) FailAsMalformed();
}

bool Link::OnFrame(const FrameHeader& header, FrameReader frame) {
  // A channel that is gone was closed here, and its peer has not heard yet.
  const auto forward = [&, id = header.channel](auto& channels) REQUIRES_ENGINE {
    const auto found = channels.find(id);
    return found == channels.end() || found->second->OnFrame(header.type, frame);
  };
  switch (header.type) {
    case FrameType::kPing:
      Write(FrameType::kPong, 0);
      return true;
    case FrameType::kPong:
      liveness_.NotePong();
      return true;
    case FrameType::kGoodbye:
      parting_ = true;
      Fail(Error(absl::StatusCode::kUnavailable, peer_.name, " has stopped"));
      return true;
    case FrameType::kGrantDone: {
      const auto number = frame.Get<uint64_t>();
      // Those of an earlier connection were revoked with it.
      const bool revoked = (number ^ FirstGrantOf(generation_)) >= FirstGrantOf(1);
      const bool mapped = lent_.IsMapped(number);
      if (!frame.ok() || (!revoked && !lent_.OnGrantDone(number))) return false;
      mapped ? liveness_.NoteBulkProgress() : NoteBulkProgress();
      Flush();
      return true;
    }
    case FrameType::kPause:
      paused_ = frame.GetFlag();
      ScheduleAllChunks();
      return frame.ok();
    case FrameType::kUnmap:
      return ipc_reader_.OnUnmap(frame);
    case FrameType::kUnmapped:
      return ipc_exporter_.OnUnmapped(frame.Get<uint64_t>());
    case FrameType::kFreed:
      return mapped_reader_.OnFreed(frame);
    case FrameType::kSeen: {
      const auto position = frame.Get<uint64_t>();
      return frame.ok() && frames_.OnSeen(position);
    }
    case FrameType::kOpen: {
      const uint32_t id = header.channel;
      const auto channel = std::make_shared<ReceiveChannel>(*this, id, frame.Get<ChannelRoute>());
      if (!frame.ok() || !receive_channels_.emplace(id, channel).second) return false;
      observer_.OnChannelOpened(channel);
      return true;
    }
    case FrameType::kMessage:
    case FrameType::kWithdraw:
    case FrameType::kConfirm:
    case FrameType::kDiffers:
    case FrameType::kBlocked:
    case FrameType::kClose:
      return forward(receive_channels_);
    case FrameType::kAck:
    case FrameType::kPull:
    case FrameType::kUnpull:
    case FrameType::kReceived:
    case FrameType::kReject:
    case FrameType::kWant:
    case FrameType::kRefuse:
      return forward(send_channels_);
  }
  return false;
}

void Link::OnChunk(const ChunkHeader& header, Bytes data) {
  liveness_.NoteHeard();
  if (failed()) return;
  engine_.KeepAwake();
  GrantHold grant;
  if (header.is_grant()) {
    // A read that fails takes the connection with it, so it is never reported as done.
    grant = std::make_shared<GrantGuard>([self = shared_from_this(), generation = generation_,
                                          number = grants_received_++]() REQUIRES_ENGINE {
      if (self->is_connected() && self->generation_ == generation)
        self->Write(FrameType::kGrantDone, 0).Put(number);
    });
  }
  const auto found = receive_channels_.find(header.channel);
  if (found != receive_channels_.end() && !found->second->OnChunk(header, data, grant))
    FailAsMalformed();
}

// Liveness and failure.

bool Link::idle() const {
  const auto is_idle = [](const auto& entry) { return entry.second->idle(); };
  return std::ranges::all_of(send_channels_, is_idle) &&
         std::ranges::all_of(receive_channels_, is_idle);
}

bool Link::ExpectsAnswer() const {
  return !is_connected() || !idle() || observer_.IsWaitingFor(*this);
}

bool Link::HeardWithin(Nanos span) const {
  return is_connected() && connection_->HeardWithin(span);
}

void Link::Ping() {
  if (is_connected()) Write(FrameType::kPing, 0);
}

void Link::AskIfAlive() {
  if (is_connected() && reconnector_ != nullptr) reconnector_->AskIfAlive();
}

absl::Status Link::CheckProgress(int calls) {
  return is_connected() ? connection_->CheckProgress(calls) : absl::OkStatus();
}

// An idle link gives its buffers back.
void Link::OnIdle() {
  if (connection_->busy() || closing_ > 0) return;
  frames_.ReleaseMemory();
  scratch_ = {};
}

void Link::SayGoodbye() {
  parting_ = true;
  Write(FrameType::kGoodbye, 0);
}

uint64_t Link::CountHeldBytes() const {
  uint64_t bytes = 0;
  for (const auto& [id, channel] : receive_channels_) bytes += channel->held_bytes();
  return bytes;
}

void Link::OnConnectionFailed(const absl::Status& status) {
  if (reconnector_ == nullptr || parting_) return FailAsLost(Std(status.message()));
  if (!is_connected()) return;
  Disconnect();
  engine_.Defer([self = shared_from_this(), status]() REQUIRES_ENGINE {
    if (!self->failed() && !self->is_connected()) self->reconnector_->OnDisconnected(status);
  });
}

void Link::FailAsLost(std::string_view cause) {
  Fail(Error(absl::StatusCode::kUnavailable, is_up() ? "lost " : "cannot reach ", peer_.name,
             " at ", peer_.address, ": ", Absl(cause)));
}

void Link::FailAsMalformed() {
  Fail(Error(absl::StatusCode::kDataLoss, peer_.name, " sent data that breaks the link protocol"));
}

void Link::Fail(const absl::Status& status) {
  if (failed()) return;
  failure_ = status;
  engine_.Defer([self = shared_from_this()]() REQUIRES_ENGINE { self->TearDown(); });
}

void Link::TearDown() {
  path_.meters().link_failures += parting_ ? 0 : 1;
  liveness_.Stop();
  while (!send_channels_.empty()) send_channels_.begin()->second->OnLinkFailed(failure_);
  while (!receive_channels_.empty()) receive_channels_.begin()->second->OnLinkFailed(failure_);
  path_.Close();
  ipc_exporter_.Close();
  ipc_reader_.Close();
  mapped_exporter_.Close();
  mapped_reader_.Close();
  up_ = false;
  if (const auto connection = std::exchange(connection_, nullptr)) {
    ++closing_;
    connection->Close([self = shared_from_this()]()
                          REQUIRES_ENGINE { self->OnConnectionReleased(); });
  }
  observer_.OnLinkFailed(*this, failure_);
}

}  // namespace tensorferry
