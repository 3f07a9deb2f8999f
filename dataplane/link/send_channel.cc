#include "dataplane/link/send_channel.h"

#include <algorithm>
#include <limits>

#include "base/status.h"
#include "dataplane/link/link.h"

namespace tensorferry {
namespace {

// The receiver is idle while messages gather, so a packet leaves with every so many.
constexpr uint64_t kMaxCoalesced = 64;
constexpr size_t kGpuPiecesAhead = 4;

}  // namespace

const char* OutgoingMessage::DescribeWait() const {
  switch (state_) {
    case State::kHeld:
      return "the receiver has no room for it and has not posted its receive";
    case State::kAnnounced:
      return "its receive has not been posted";
    case State::kStreaming:
      return stream_wait_.active() ? "the work before it on its stream has not finished"
                                   : "its bytes were still moving";
    default:
      return "the receiver has not acknowledged it";
  }
}

void OutgoingMessage::OnPiecesArrived() {
  if (chunker_->done() && bulk_->lent_pages()) channel_->Confirm(*this);
}

void OutgoingMessage::OnSourceFailed(const absl::Status& status) {
  channel_->FailAtSource(*this, status);
}

void OutgoingMessage::OnCarrierUnavailable() { channel_->SendAsChunks(*this); }

bool SendChannel::has_credit() const {
  return link_->is_up() && credit_spent_ - credit_returned_ < link_->peer_budget();
}

void SendChannel::Send(OutgoingMessage& message) {
  if (held_.empty() && ends_.empty() && has_credit()) return Transmit(message, /*wanted=*/false);
  Hold(message);
  if (wanted_.contains(message.envelope.key)) SendWanted(message.envelope.key);
  SendHeld();
}

void SendChannel::Hold(OutgoingMessage& message) {
  message.number_ = message.urgent ? next_urgent_place_++ : next_place_++;
  if (message.envelope.kind == Envelope::Kind::kEndOfStream) {
    ends_.emplace(message.number_, &message);
    ends_by_name_.emplace(message.envelope.key.name, message.number_);
    due_ends_.insert(message.number_);
    return;
  }
  held_.emplace_hint(held_.end(), message.number_, &message);
  held_by_key_.emplace(message.envelope.key.name, message.envelope.key.step, message.number_);
}

void SendChannel::Unhold(OutgoingMessage& message) {
  const std::string_view name = message.envelope.key.name;
  if (ends_.erase(message.number_) > 0) {
    ends_by_name_.erase({name, message.number_});
    due_ends_.erase(message.number_);
    return;
  }
  held_.erase(message.number_);
  held_by_key_.erase({name, message.envelope.key.step, message.number_});
  for (auto end = ends_by_name_.lower_bound({name, 0});
       end != ends_by_name_.end() && end->first == name; ++end) {
    due_ends_.insert(end->second);
  }
}

OutgoingMessage* SendChannel::FirstHeld(std::string_view name, std::optional<int64_t> step) const {
  const auto first =
      held_by_key_.lower_bound({name, step.value_or(std::numeric_limits<int64_t>::min()), 0});
  if (first == held_by_key_.end()) return nullptr;
  const auto& [first_name, first_step, place] = *first;
  return first_name == name && step.value_or(first_step) == first_step ? held_.at(place) : nullptr;
}

void SendChannel::SendHeld() {
  if (!link_->is_up()) return;
  while (!held_.empty() && has_credit()) {
    OutgoingMessage& message = *held_.begin()->second;
    Unhold(message);
    Transmit(message, /*wanted=*/false);
  }
  while (!due_ends_.empty()) {
    OutgoingMessage& end = *ends_.at(due_ends_.extract(due_ends_.begin()).value());
    if (FirstHeld(end.envelope.key.name, std::nullopt) != nullptr) continue;
    Unhold(end);
    Transmit(end, /*wanted=*/false);
  }
  if (blocked_ == held_.empty()) {
    blocked_ = !blocked_;
    wanted_.clear();
    link_->Write(FrameType::kBlocked, id_).Put<uint8_t>(blocked_ ? 1 : 0);
  }
}

void SendChannel::SendWanted(const Key& key) {
  OutgoingMessage* message = FirstHeld(key.name, key.step);
  if (message == nullptr) {
    wanted_.insert(key);
    return;
  }
  wanted_.erase(key);
  Unhold(*message);
  Transmit(*message, /*wanted=*/true);
}

void SendChannel::Transmit(OutgoingMessage& message, bool wanted) {
  const uint64_t size = message.payload.size();
  const bool is_call = message.envelope.kind == Envelope::Kind::kCall;
  const bool pulled = message.early_pull && size > 0 && link_->IsCurrent(*message.early_pull) &&
                      !message.early_pull->takes_bulk;
  // A message whose memory is gone is announced, and fails once it is pulled.
  const bool eager =
      message.envelope.kind == Envelope::Kind::kEndOfStream || (is_call && size == 0) ||
      (!wanted && !message.early_pull && message.payload.at_hand() && size < link_->eager_limit() &&
       !(is_call && link_->ReadsInPlace(message.payload)) &&
       message.payload.CheckMemory(0, size).ok());
  const bool may_wait = on_wire_.size() >= kCoalesceFrom && next_sequence_ % kMaxCoalesced != 0;
  FrameWriter frame = link_->WriteMessage(id_, may_wait);
  frame.Put(eager    ? Form::kEager
            : wanted ? Form::kWanted
            : pulled ? Form::kPulled
                     : Form::kAnnounced);
  message.envelope.Write(frame);
  if (eager) {
    message.payload.Pack(0, frame.Extend(size));
    link_->data_path().meters().copied_bytes += size;
  } else if (pulled && !wanted) {
    frame.Put(*message.early_pull);
  }
  credit_spent_ += CreditCost(message.envelope, frame.size());

  message.state_ = eager ? OutgoingMessage::State::kUnacked : OutgoingMessage::State::kAnnounced;
  message.sent_in_full_ = eager;
  message.number_ = next_sequence_++;
  on_wire_.emplace_hint(on_wire_.end(), message.number_, &message);
  if (!pulled || wanted) return;
  link_->KeepChunksBehindFrames();
  BeginAttempt(message, /*attempt=*/1, *message.early_pull, /*ties=*/{});
}

std::optional<PullOptions> SendChannel::EarlyPullFor(const Payload& destination) const {
  if (closed() || !link_->ReadsInPlace(destination) || !destination.ties().empty())
    return std::nullopt;
  return link_->PullOptionsFor(destination);
}

// What was sent in full stays so, since the frame that says it was received may be on its way.
void SendChannel::VoidPulls() {
  pulled_.clear();
  for (const auto& [sequence, message] : on_wire_) {
    StopCarrying(*message);
    message->sent_in_full_ |= message->carried_in_full_;
    EndAttempt(*message);
  }
}

void SendChannel::OnLinkUp() {
  link_->Write(FrameType::kOpen, id_).Put(route_);
  SendHeld();
}

bool SendChannel::OnFrame(FrameType type, FrameReader& frame) {
  if (type == FrameType::kAck) {
    const auto held = frame.Get<uint64_t>();
    const auto credit_returned = frame.Get<uint64_t>();
    return frame.ok() && OnAck(held, credit_returned);
  }
  if (type == FrameType::kWant) {
    const bool wanted = frame.GetFlag();
    const Key key = Key::Read(frame);
    if (!wanted) wanted_.erase(key);
    if (wanted && blocked_ && frame.ok()) SendWanted(key);
    SendHeld();
  } else if (type == FrameType::kRefuse) {
    const absl::Status status = frame.GetStatus();
    // The receiver answered everything that it took before it refused.
    for (auto& [sequence, message] : on_wire_) {
      StopCarrying(*message);
      message->sent_in_full_ = message->carried_in_full_ = message->relayed = false;
    }
    Shut(status);
  } else if (!OnAnswer(type, frame)) {
    return false;
  }
  return frame.ok();
}

bool SendChannel::OnAck(uint64_t held, uint64_t credit_returned) {
  if (held < acked_ || held > next_sequence_ || credit_returned < credit_returned_ ||
      credit_returned > credit_spent_) {
    return false;
  }
  for (auto next = on_wire_.lower_bound(acked_); next != on_wire_.end() && next->first < held;) {
    OutgoingMessage& message = *(next++)->second;
    if (message.state_ == OutgoingMessage::State::kUnacked)
      Finish(message, {absl::OkStatus(), true});
  }
  acked_ = held;
  credit_returned_ = credit_returned;
  SendHeld();
  return true;
}

bool SendChannel::OnAnswer(FrameType type, FrameReader& frame) {
  const auto found = on_wire_.find(frame.Get<uint64_t>());
  if (!frame.ok() || found == on_wire_.end()) return true;  // Withdrawn meanwhile.
  OutgoingMessage& message = *found->second;
  if (type == FrameType::kReject) return Finish(message, {frame.GetStatus(), false}), true;
  if (message.state_ == OutgoingMessage::State::kUnacked) return true;
  if (type == FrameType::kReceived) {
    if (message.bulk_ != nullptr) message.bulk_->NoteReceived();
    StopCarrying(message);
    if (message.may_be_whole()) Finish(message, {absl::OkStatus(), true});
    return true;
  }
  if (message.state_ == OutgoingMessage::State::kStreaming) std::erase(pulled_, &message);
  message.state_ = OutgoingMessage::State::kAnnounced;
  message.sent_in_full_ = false;
  EndAttempt(message);
  return type != FrameType::kPull || OnPull(message, frame);
}

void SendChannel::StopCarrying(OutgoingMessage& message) {
  if (const auto bulk = std::exchange(message.bulk_, nullptr))
    message.carried_in_full_ = bulk->Stop();
}

void SendChannel::EndAttempt(OutgoingMessage& message) {
  message.bulk_.reset();
  message.carried_in_full_ = false;
  message.chunker_.reset();
  message.stream_wait_.Cancel();
  message.comparison_.reset();
}

bool SendChannel::OnPull(OutgoingMessage& message, FrameReader& frame) {
  message.relayed = false;
  const auto attempt = frame.Get<uint32_t>();
  const PullOptions options = frame.GetPullOptions();
  if (!link_->IsCurrent(options)) return true;  // Another follows.
  if (options.takes_bulk && (link_->carrier() == nullptr || message.payload.size() == 0))
    return false;
  std::vector<TiedRanges> ties;
  for (auto count = frame.Get<uint32_t>(); count > 0 && frame.ok(); --count) {
    const TiedRanges& tied = ties.emplace_back(frame.Get<TiedRanges>());
    const uint64_t size = message.payload.size();
    if (tied.length > size || std::max(tied.first, tied.other) > size - tied.length) return false;
  }
  BeginAttempt(message, attempt, options, ties);
  return true;
}

void SendChannel::BeginAttempt(OutgoingMessage& message, uint32_t attempt,
                               const PullOptions& options, const std::vector<TiedRanges>& ties) {
  message.attempt_ = attempt;
  message.state_ = OutgoingMessage::State::kStreaming;
  message.chunker_ =
      std::make_unique<Chunker>(link_->engine(), link_->data_path(), message.payload, options);
  if (!ties.empty()) {
    CompareThenStream(message, ties);
  } else if (message.payload.earlier_work.empty()) {
    Stream(message, absl::OkStatus());
  } else {
    message.stream_wait_.Start(link_->engine(), message.payload.earlier_work,
                               std::bind_front(&SendChannel::Stream, this, std::ref(message)));
  }
}

void SendChannel::CompareThenStream(OutgoingMessage& message, const std::vector<TiedRanges>& ties) {
  std::vector<uint32_t> places;
  std::vector<ByteRange> ranges;
  for (uint32_t place = 0; place < ties.size(); ++place) {
    const TiedRanges& tied = ties[place];
    if (message.payload.AreSameMemory(tied)) continue;
    places.push_back(place);
    ranges.insert(ranges.end(), {{tied.first, tied.length}, {tied.other, tied.length}});
  }
  const auto judge = [this, &message, places](const absl::StatusOr<std::vector<uint64_t>>& sums)
                         REQUIRES_ENGINE {
                           for (size_t i = 0; sums.ok() && i < places.size(); ++i) {
                             if ((*sums)[2 * i] == (*sums)[2 * i + 1]) continue;
                             message.state_ = OutgoingMessage::State::kAnnounced;
                             EndAttempt(message);
                             link_->Write(FrameType::kDiffers, id_)
                                 .Put(message.number_)
                                 .Put(message.attempt_)
                                 .Put(places[i]);
                             return;
                           }
                           Stream(message, sums.status());
                         };
  message.comparison_ = ChecksumJob::Start(link_->engine(), message.payload, std::move(ranges),
                                           /*sampled=*/false, OnGpuReadingOf(message), judge);
}

void SendChannel::Stream(OutgoingMessage& message, const absl::Status& readiness) {
  if (!readiness.ok()) return FailAtSource(message, readiness);
  message.stream_wait_.Cancel();
  if (!link_->is_connected()) return;  // The pull is about to be void.
  if (const PullOptions& options = message.chunker_->options(); options.takes_bulk) {
    message.channel_ = this;
    message.bulk_ = link_->carrier()->Send({id_, message.attempt_, message.number_},
                                           message.payload.size(), options.to_gpu, message);
  }
  // A carrier takes whole messages, and keeps its own order.
  message.size_class_ = link_->carrier() != nullptr ? 0 : SizeClassOf(message.payload.size());
  pulled_.insert(After(message.size_class_), &message);
  link_->ScheduleChunks(id_);
}

SendChannel::Pulled::iterator SendChannel::After(int size_class) {
  if (pulled_.empty() || pulled_.back()->size_class_ <= size_class) return pulled_.end();
  return std::ranges::upper_bound(pulled_, size_class, {}, &OutgoingMessage::size_class_);
}

SendChannel::Pulled::iterator SendChannel::FirstUnpaused(const Pulled::iterator& from) {
  return std::find_if(from, pulled_.end(), [this](const OutgoingMessage* each) {
    return !link_->paused() || !each->chunker_->options().to_gpu;
  });
}

bool SendChannel::CarryFirst() {
  const auto first = FirstUnpaused(pulled_.begin());
  if (first == pulled_.end() || (*first)->bulk_ == nullptr) return false;
  OutgoingMessage& message = **first;
  const bool staged = message.chunker_->options().to_gpu || message.payload.any_gpu() != nullptr;
  while (!message.chunker_->done()) {
    if (staged && !link_->may_send_staged_piece()) return false;
    std::optional<BulkPiece> piece = message.chunker_->NextForCarrier();
    if (!piece) return false;
    if (staged) piece->memory = link_->CountStagedPiece(*piece);
    message.bulk_->Add(*std::move(piece));
  }
  pulled_.erase(first);
  return true;
}

// The receiver starts again from the first byte when a chunk comes.
void SendChannel::SendAsChunks(OutgoingMessage& message) {
  StopCarrying(message);
  if (message.chunker_->done()) pulled_.push_back(&message);
  message.chunker_ = std::make_unique<Chunker>(link_->engine(), link_->data_path(), message.payload,
                                               message.chunker_->options());
  link_->ScheduleChunks(id_);
}

std::optional<Chunk> SendChannel::NextChunk(Connection& connection, bool may_grant,
                                            ByteBuffer& scratch, OutgoingMessage*& source) {
  // Either step can take a message off the front, and so give the other more to do.
  for (size_t before = SIZE_MAX; std::exchange(before, pulled_.size()) != pulled_.size();) {
    while (CarryFirst()) {
    }
    PrepareGpuPieces();
  }
  for (const int before : {last_served_class_, -1}) {
    for (auto next = FirstUnpaused(After(before)); next != pulled_.end();
         next = FirstUnpaused(After((*next)->size_class_))) {
      OutgoingMessage& message = **next;
      if (message.bulk_ != nullptr) return std::nullopt;
      const absl::Status memory =
          message.payload.CheckMemory(message.chunker_->offset(), connection.max_send_size());
      if (!memory.ok()) {
        FailAtSource(message, memory);
        return NextChunk(connection, may_grant, scratch, source);
      }
      if (auto chunk = ChunkOf(next, connection, may_grant, scratch, source)) return chunk;
    }
  }
  return std::nullopt;
}

std::optional<Chunk> SendChannel::ChunkOf(const Pulled::iterator& pulled, Connection& connection,
                                          bool may_grant, ByteBuffer& scratch,
                                          OutgoingMessage*& source) {
  OutgoingMessage& message = **pulled;
  std::optional<Chunk> chunk = message.chunker_->Next(connection, may_grant, scratch);
  if (!chunk) return std::nullopt;
  last_served_class_ = message.size_class_;
  chunk->header.channel = id_;
  chunk->header.attempt = message.attempt_;
  chunk->header.sequence = message.number_;
  if (chunk->reads_payload || chunk->header.is_grant()) {
    source = &message;
    ++message.readers_;
  }
  if (message.chunker_->done()) {
    pulled_.erase(pulled);
    message.sent_in_full_ = !message.chunker_->made_grants();
    ConfirmIfDue(message);
  }
  return chunk;
}

void SendChannel::PrepareGpuPieces() {
  size_t room = kGpuPiecesAhead;  // For each size class.
  for (auto next = FirstUnpaused(pulled_.begin()); next != pulled_.end();) {
    OutgoingMessage& message = **next;
    const absl::StatusOr<size_t> pieces =
        message.payload.any_gpu() == nullptr
            ? room
            : message.chunker_->PrepareAhead(room, OnGpuReadingOf(message));
    if (!pieces.ok()) {
      const ptrdiff_t place = next - pulled_.begin();
      FailAtSource(message, pieces.status());
      next = FirstUnpaused(pulled_.begin() + std::min(place, std::ssize(pulled_)));
      continue;
    }
    room -= std::clamp<size_t>(*pieces, 1, room);
    next = FirstUnpaused(room > 0 ? std::next(next) : After(message.size_class_));
    if (next != pulled_.end() && (*next)->size_class_ != message.size_class_)
      room = kGpuPiecesAhead;
  }
}

OnGpuReading SendChannel::OnGpuReadingOf(OutgoingMessage& message) {
  return [this, &message]() -> GpuCallback {
    ++message.packers_;
    return std::bind_front(&SendChannel::OnPacked, shared_from_this(), std::ref(message));
  };
}

void SendChannel::OnPacked(OutgoingMessage& message, const absl::Status& status) {
  if (!status.ok() && !message.settled()) FailAtSource(message, status);
  if (!closed()) link_->ScheduleChunks(id_);
  --message.packers_;
  ReturnIfUnread(message);
}

void SendChannel::FailAtSource(OutgoingMessage& message, const absl::Status& status) {
  Withdraw(message, status, WithContext("the sender failed", status));
}

// A read that bypasses this CPU may have seen memory that the caller had already taken back, so the
// receiver trusts it only once told otherwise.
void SendChannel::ConfirmIfDue(OutgoingMessage& message) {
  const Chunker* chunker = message.chunker_.get();
  if (chunker == nullptr || !chunker->made_grants() || !chunker->done() || message.readers_ > 0) {
    return;
  }
  Confirm(message);
}

void SendChannel::Confirm(OutgoingMessage& message) {
  const absl::Status memory = message.payload.CheckMemory(0, message.payload.size());
  if (!memory.ok()) return FailAtSource(message, memory);
  message.sent_in_full_ = true;
  link_->Write(FrameType::kConfirm, id_).Put(message.number_).Put(message.attempt_);
}

void SendChannel::OnChunkRead(OutgoingMessage& source) {
  if (--source.readers_ > 0) return;
  source.reclaim_.Reset();
  source.outcome_ ? ReturnIfUnread(source) : ConfirmIfDue(source);
}

void SendChannel::ReturnIfUnread(OutgoingMessage& message) {
  if (!message.outcome_ || message.readers_ > 0 || message.packers_ > 0) return;
  message.OnSent(message.outcome_->status, message.outcome_->may_have_arrived);
}

void SendChannel::Withdraw(OutgoingMessage& message, const absl::Status& status,
                           const absl::Status& for_peer) {
  const OutgoingMessage::State state = message.state_;
  if (state == OutgoingMessage::State::kAnnounced || state == OutgoingMessage::State::kStreaming) {
    link_->Write(FrameType::kWithdraw, id_).Put(message.number_).PutStatus(for_peer);
  }
  Fail(message, status);
  if (state == OutgoingMessage::State::kHeld) SendHeld();
}

void SendChannel::Fail(OutgoingMessage& message, const absl::Status& status) {
  StopCarrying(message);
  Finish(message, {status, message.may_be_whole()});
}

void SendChannel::Finish(OutgoingMessage& message, Outcome outcome) {
  if (message.state_ == OutgoingMessage::State::kHeld) {
    Unhold(message);
  } else {
    on_wire_.erase(message.number_);
  }
  if (message.chunker_ != nullptr && !message.sent_in_full_) {
    // Usually the first, if it is there: a channel that closes fails its messages in order.
    const auto place = std::find(pulled_.begin(), pulled_.end(), &message);
    if (place != pulled_.end()) pulled_.erase(place);
  }
  message.state_ = OutgoingMessage::State::kFinished;
  EndAttempt(message);
  message.outcome_ = std::move(outcome);
  if (message.readers_ > 0) message.reclaim_ = link_->Reclaim();
  ReturnIfUnread(message);
}

void SendChannel::Close(const absl::Status& status, const absl::Status& for_peer) {
  if (closed()) return;
  if (link_->is_up()) link_->Write(FrameType::kClose, id_).PutStatus(for_peer);
  Shut(status);
}

void SendChannel::Shut(const absl::Status& status) {
  for (auto* messages : {&on_wire_, &held_, &ends_}) {
    while (!messages->empty()) Fail(*messages->begin()->second, status);
  }
  std::exchange(link_, nullptr)->RemoveSendChannel(id_);
}

}  // namespace tensorferry
