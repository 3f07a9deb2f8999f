#include "dataplane/link/link.h"

#include <algorithm>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

// Silence is counted in checks rather than time, so a process that was itself stopped does not
// blame its peers.
constexpr int kChecksPerTimeout = 10;
constexpr Nanos kReclaimGrace = 1s;
constexpr int kMaxGraces = 30;
// An acknowledgement of its own doubles the system calls of a request and its reply. It waits for
// the reply only after this many replies in a row came this quickly.
constexpr int kQuickRepliesToTrust = 4;
constexpr Nanos kQuickReply = 50us;  // A Python program needs about 20.
// Four of the largest, or enough small ones to cover a round trip.
constexpr size_t kMaxOffers = 256;
constexpr size_t kMaxOffersUnderLimit = 4;  // Each may pin a piece of its own, at both ends.
constexpr uint64_t kMaxBytesOnOffer = 32 << 20;
constexpr size_t kLargestBacklog = 16 << 20;
// Then the lock is given up, and incoming frames get their turn.
constexpr size_t kBytesPerTurn = 1 << 20;

}  // namespace

Link::Link(ProgressEngine& engine, LinkObserver& observer, PeerAddress peer,
           const LinkSettings& settings)
    : engine_(engine),
      observer_(observer),
      peer_(std::move(peer)),
      settings_(settings),
      reclaim_timer_(engine, [this] { OnReclaimOverdue(); }),
      liveness_timer_(engine, [this] { CheckLiveness(); }) {
  liveness_timer_.Set(Now() + settings_.peer_timeout / kChecksPerTimeout);
}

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

void Link::Up(std::shared_ptr<Connection> connection, Path path, uint64_t peer_budget) {
  path_ = std::move(path);
  meters().path_fallbacks += path_.fallback_reason.empty() ? 0 : 1;
  meters().staging_fallbacks += path_.gpu == GpuPath::kStaged ? 1 : 0;
  connection_ = std::move(connection);
  connection_->set_listener(shared_from_this());
  peer_budget_ = peer_budget;
  heard_ = true;
  for (auto& [id, channel] : send_channels_) channel->OnLinkUp();
  observer_.OnLinkUp(*this);
}

// Sending.

FrameWriter Link::Write(FrameType type, uint32_t channel, bool may_wait) {
  const bool waits = may_wait && filling_.size() < connection_->max_send_size();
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

void Link::AddToNextPacket(uint32_t channel, bool& listed) {
  if (!std::exchange(listed, true)) acks_owed_.push_back(channel);
}

void Link::FlushAck() {
  if (unanswered_since_) quick_replies_ = 0;
  unanswered_since_ = engine_.polled_at();
  quick_replies_ == kQuickRepliesToTrust ? FlushNextRound() : Flush();
}

void Link::Flush() {
  if (std::exchange(flush_scheduled_, true)) return;
  engine_.Defer([self = shared_from_this()] {
    self->flush_scheduled_ = false;
    self->Pump();
  });
}

void Link::FlushNextRound() {
  if (std::exchange(next_round_scheduled_, true)) return;
  engine_.NextRound([self = shared_from_this()] {
    self->next_round_scheduled_ = false;
    self->Pump();
  });
}

void Link::OfferChunks(uint32_t channel) {
  if (std::find(streaming_.begin(), streaming_.end(), channel) == streaming_.end()) {
    streaming_.push_back(channel);
  }
  Flush();
}

void Link::Pump() {
  for (size_t total = 0; is_up() && !failed();) {
    if (connection_->busy()) return engine_.KeepAwake();
    if (total >= kBytesPerTurn) return FlushNextRound();
    // Frames go first, but a stream of small messages must not starve the large ones.
    std::optional<size_t> size =
        frame_bytes_in_a_row_ < connection_->max_send_size() ? SendPacket() : SendChunk();
    if (!size) size = SendChunk();
    if (!size) size = SendPacket();
    if (!size) return;
    total += *size;
  }
}

std::optional<size_t> Link::SendPacket() {
  if (sent_ == sending_.size()) {
    for (uint32_t id : acks_owed_) {
      if (auto found = receive_channels_.find(id); found != receive_channels_.end()) {
        found->second->WriteAck();
      }
    }
    acks_owed_.clear();
    if (filling_.empty()) return std::nullopt;
    std::swap(filling_, sending_);
    filling_.clear();
    sent_ = 0;
  }
  const Bytes packet = sending_.bytes().subspan(
      sent_, std::min(sending_.size() - sent_, connection_->max_send_size()));
  sent_ += packet.size();
  frame_bytes_in_a_row_ += packet.size();
  connection_->SendPacket(packet);
  return packet.size();
}

std::optional<size_t> Link::SendChunk() {
  frame_bytes_in_a_row_ = 0;
  for (; !streaming_.empty(); streaming_.pop_front()) {
    const auto found = send_channels_.find(streaming_.front());
    if (found == send_channels_.end()) continue;
    std::shared_ptr<SendChannel> channel = found->second;
    const bool limited = fetcher() != nullptr && fetcher()->registrar().limited();
    const bool may_offer = offers_.size() < (limited ? kMaxOffersUnderLimit : kMaxOffers) &&
                           bytes_on_offer_ < kMaxBytesOnOffer;
    Outgoing* source = nullptr;
    std::optional<Chunk> chunk = channel->NextChunk(*connection_, may_offer, scratch_, source);
    // It keeps its turn until an offer is answered.
    if (!chunk && !may_offer && channel->has_chunks()) return std::nullopt;
    if (!chunk) continue;
    std::rotate(streaming_.begin(), streaming_.begin() + 1, streaming_.end());
    engine_.KeepAwake();
    chunk->gathering.size > 0 ? connection_->GatherChunk(chunk->header, chunk->gathering)
                              : connection_->SendChunk(chunk->header, chunk->data);
    Lent lent{std::move(channel), source, std::move(chunk->held), chunk->header.offered};
    bytes_on_offer_ += lent.offered;
    if (chunk->header.offered > 0) {
      offers_.emplace(offers_made_++, std::move(lent));
    } else if (connection_->busy()) {
      in_lane_ = std::move(lent);
    } else {
      Return(lent);
    }
    return chunk->size();
  }
  return std::nullopt;
}

void Link::OnSendDone() {
  if (const std::optional<Lent> lent = std::exchange(in_lane_, std::nullopt)) Return(*lent);
  Flush();
}

void Link::Return(const Lent& lent) {
  bytes_on_offer_ -= lent.offered;
  if (lent.source != nullptr) lent.channel->OnChunkRead(*lent.source);
}

std::shared_ptr<void> Link::Reclaim() {
  if (failed()) return nullptr;
  if (reclaims_++ == 0) {
    graces_ = 0;
    GrantGrace();
  }
  return {this, [self = shared_from_this()](void*) {
            if (--self->reclaims_ == 0) self->reclaim_timer_.Cancel();
          }};
}

void Link::GrantGrace() {
  ++graces_;
  ponged_ = false;
  if (!offers_.empty()) Write(FrameType::kPing, 0);
  reclaim_timer_.Set(Now() + kReclaimGrace);
}

void Link::OnReclaimOverdue() {
  // A peer that answers is only waiting for its GPU to finish with our offers.
  if (ponged_ && !offers_.empty() && graces_ < kMaxGraces) return GrantGrace();
  FailAsLost("it stopped answering, so a cancelled transfer closed the link by force");
}

void Link::NoteBulkProgress() {
  heard_ = true;
  engine_.KeepAwake();
  if (reclaim_timer_.is_set()) reclaim_timer_.Set(Now() + kReclaimGrace);
}

void Link::NoteCopying(const absl::Status& cause) {
  if (std::exchange(noted_copying_, true)) return;
  ++meters().copy_fallbacks;
  const std::string remark =
      absl::StrCat("some memory is copied rather than read in place: ", cause.message());
  Log(LogLevel::kWarning, "on the link to ", peer_.name, ", ", remark);
  absl::StrAppend(&path_.fallback_reason, path_.fallback_reason.empty() ? "" : "; ", remark);
}

MemoryRegistrar* Link::gpu_pinner() {
  if (path_.gpu == GpuPath::kCudaIpc) return &ipc_;
  return path_.gpu == GpuPath::kGpuDirect ? &fetcher()->registrar() : nullptr;
}

absl::Status Link::CheckMayStage() const {
  if (settings_.allow_staging || path_.gpu != GpuPath::kStaged) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "GPU memory would be staged through the host, which is not allowed: ",
               path_.gpu_fallback_reason);
}

void Link::NoteStaging(const absl::Status& cause) {
  if (std::exchange(path_.gpu, GpuPath::kStaged) == GpuPath::kStaged) return;
  ++meters().staging_fallbacks;
  path_.gpu_fallback_reason = std::string(cause.message());
  Log(LogLevel::kWarning, "on the link to ", peer_.name,
      ", GPU memory falls back to staging: ", cause.message());
}

// Receiving.

std::shared_ptr<void> Link::CountBacklog(size_t size) {
  const auto pause_peer = [](Link& link, bool pause) {
    if (link.failed() || std::exchange(link.paused_peer_, pause) == pause) return;
    link.Write(FrameType::kPause, 0).Put<uint8_t>(pause ? 1 : 0);
  };
  if ((backlog_ += size) >= kLargestBacklog) pause_peer(*this, true);
  return {this, [self = shared_from_this(), size, pause_peer](void*) {
            if ((self->backlog_ -= size) <= kLargestBacklog / 2) pause_peer(*self, false);
          }};
}

void Link::OnPacket(Bytes packet) {
  heard_ = true;
  const auto handle = [this](const FrameHeader& header, FrameReader frame) {
    return !failed() && OnFrame(header, frame);
  };
  if (!failed() && !splitter_.Feed(packet, handle)) FailAsMalformed();
}

bool Link::OnFrame(const FrameHeader& header, FrameReader frame) {
  // A channel that is gone was closed here, and its peer has not heard yet.
  const auto forward = [&, id = header.channel](auto& channels) {
    const auto found = channels.find(id);
    return found == channels.end() || found->second->OnFrame(header.type, frame);
  };
  switch (header.type) {
    case FrameType::kPing:
      Write(FrameType::kPong, 0);
      return true;
    case FrameType::kPong:
      ponged_ = true;
      return true;
    case FrameType::kGoodbye:
      parting_ = true;
      Fail(Error(absl::StatusCode::kUnavailable, peer_.name, " has stopped"));
      return true;
    case FrameType::kFetched: {
      const auto offer = offers_.extract(frame.Get<uint64_t>());
      if (!frame.ok() || !offer) return false;
      NoteBulkProgress();
      Return(offer.mapped());
      Flush();
      return true;
    }
    case FrameType::kPause:
      paused_ = frame.GetFlag();
      for (const auto& [id, channel] : send_channels_) {
        if (channel->has_chunks()) OfferChunks(id);
      }
      return frame.ok();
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
    case FrameType::kLanded:
    case FrameType::kReject:
    case FrameType::kWant:
    case FrameType::kRefuse:
      return forward(send_channels_);
  }
  return false;
}

void Link::OnChunk(const ChunkHeader& header, Bytes data) {
  heard_ = true;
  if (failed()) return;
  engine_.KeepAwake();
  // Answers an offer when its last read has ended, or there is none.
  std::shared_ptr<void> fetched;
  if (header.offered > 0) {
    if (fetcher() == nullptr && path_.gpu == GpuPath::kNone) return FailAsMalformed();
    fetched = {this, [self = shared_from_this(), offer = offers_received_++](void*) {
                 if (!self->failed()) self->Write(FrameType::kFetched, 0).Put(offer);
               }};
  }
  const auto found = receive_channels_.find(header.channel);
  if (found != receive_channels_.end() && !found->second->OnChunk(header, data, fetched))
    FailAsMalformed();
}

// Liveness and failure.

bool Link::HasWork() const {
  const auto busy = [](const auto& entry) { return !entry.second->idle(); };
  return std::any_of(send_channels_.begin(), send_channels_.end(), busy) ||
         std::any_of(receive_channels_.begin(), receive_channels_.end(), busy) ||
         observer_.IsWaitingFor(*this);
}

void Link::CheckLiveness() {
  liveness_timer_.Set(Now() + settings_.peer_timeout / kChecksPerTimeout);
  if (std::exchange(heard_, false)) {
    silent_checks_ = 0;
  } else if (is_up() && !HasWork()) {
    silent_checks_ = 0;
    if (connection_->busy() || !filling_.empty() || sent_ < sending_.size()) return;
    filling_ = {};
    sending_ = {};
    sent_ = 0;
    scratch_ = {};
    splitter_.ReleaseMemory();
  } else if (++silent_checks_ >= kChecksPerTimeout) {
    FailAsLost(absl::StrCat("no answer for ",
                            absl::FormatDuration(absl::FromChrono(settings_.peer_timeout)),
                            "; it is frozen or cut off"));
  } else if (is_up()) {
    Write(FrameType::kPing, 0);
  }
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

void Link::OnConnectionFailed(const absl::Status& status) { FailAsLost(Std(status.message())); }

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
  engine_.Defer([self = shared_from_this()] { self->TearDown(); });
}

void Link::TearDown() {
  meters().link_failures += parting_ ? 0 : 1;
  liveness_timer_.Cancel();
  reclaim_timer_.Cancel();
  while (!send_channels_.empty()) send_channels_.begin()->second->OnLinkFailed(failure_);
  while (!receive_channels_.empty()) receive_channels_.begin()->second->OnLinkFailed(failure_);
  if (const auto connection = std::exchange(connection_, nullptr)) connection->Close();
  // The peer may still read these, but will never be told that what it read is good.
  for (const auto& [number, lent] : std::exchange(offers_, {})) Return(lent);
  observer_.OnLinkFailed(*this, failure_);
}

}  // namespace tensorferry
