#include "dataplane/send_channel.h"

#include <algorithm>
#include <limits>

#include "dataplane/link.h"

namespace tensorferry {
namespace {

// With this many unanswered, the next message waits one round for others to share its packet.
constexpr uint64_t kCoalesceFrom = 8;
// Shorter runs of memory are packed together rather than sent one by one.
constexpr size_t kShortestDirectRun = 32 << 10;

}  // namespace

const char* Outgoing::DescribeWait() const {
  switch (state_) {
    case State::kHeld:
      return "the receiver has no room for it and has not posted its receive";
    case State::kAnnounced:
      return "its receive has not been posted";
    case State::kStreaming:
      return "its bytes were still moving";
    default:
      return "the receiver has not acknowledged it";
  }
}

bool SendChannel::has_credit() const {
  return link_->is_up() && credit_spent_ - credit_returned_ < link_->peer_budget();
}

void SendChannel::Send(Outgoing& message) {
  if (held_.empty() && ends_.empty() && has_credit()) return Transmit(message, /*granted=*/false);
  Hold(message);
  if (wanted_.contains(message.envelope.key)) Grant(message.envelope.key);
  Release();
}

void SendChannel::Hold(Outgoing& message) {
  message.number_ = next_place_++;
  if (message.envelope.kind == Envelope::Kind::kEndOfStream) {
    ends_.emplace(message.number_, &message);
    return;
  }
  held_.emplace_hint(held_.end(), message.number_, &message);
  held_by_key_.emplace(message.envelope.key.name, message.envelope.key.step, message.number_);
}

void SendChannel::Unhold(Outgoing& message) {
  ends_.erase(message.number_);
  held_.erase(message.number_);
  held_by_key_.erase({message.envelope.key.name, message.envelope.key.step, message.number_});
}

Outgoing* SendChannel::FirstHeld(std::string_view name, std::optional<int64_t> step) const {
  const auto first =
      held_by_key_.lower_bound({name, step.value_or(std::numeric_limits<int64_t>::min()), 0});
  if (first == held_by_key_.end()) return nullptr;
  const auto& [first_name, first_step, place] = *first;
  return first_name == name && step.value_or(first_step) == first_step ? held_.at(place) : nullptr;
}

void SendChannel::Release() {
  if (!link_->is_up()) return;
  while (!held_.empty() && has_credit()) {
    Outgoing& message = *held_.begin()->second;
    Unhold(message);
    Transmit(message, /*granted=*/false);
  }
  for (auto next = ends_.begin(); next != ends_.end();) {
    Outgoing& end = *(next++)->second;
    if (FirstHeld(end.envelope.key.name, std::nullopt) != nullptr) continue;
    Unhold(end);
    Transmit(end, /*granted=*/false);
  }
  if (blocked_ == held_.empty()) {
    blocked_ = !blocked_;
    wanted_.clear();
    link_->Write(FrameType::kBlocked, id_).Put<uint8_t>(blocked_ ? 1 : 0);
  }
}

void SendChannel::Grant(const Key& key) {
  Outgoing* message = FirstHeld(key.name, key.step);
  if (message == nullptr) {
    wanted_.insert(key);
    return;
  }
  wanted_.erase(key);
  Unhold(*message);
  Transmit(*message, /*granted=*/true);
}

void SendChannel::Transmit(Outgoing& message, bool granted) {
  const uint64_t size = message.payload.size();
  const bool eager = message.envelope.kind == Envelope::Kind::kEndOfStream ||
                     (!granted && size < link_->eager_limit());
  FrameWriter frame =
      link_->WriteMessage(id_, /*may_wait=*/next_sequence_ - acked_ >= kCoalesceFrom);
  frame.Put(eager ? Form::kEager : granted ? Form::kGranted : Form::kAnnounced);
  message.envelope.Write(frame);
  if (eager) message.payload.Pack(0, frame.Extend(size));
  credit_spent_ += CreditCost(message.envelope, frame.size());

  message.state_ = eager ? Outgoing::State::kUnacked : Outgoing::State::kAnnounced;
  message.sent_in_full_ = eager;
  message.number_ = next_sequence_++;
  on_wire_.emplace_hint(on_wire_.end(), message.number_, &message);
}

void SendChannel::OnLinkUp() {
  link_->Write(FrameType::kOpen, id_).Put(route_);
  Release();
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
    if (wanted && blocked_ && frame.ok()) Grant(key);
    Release();
  } else if (type == FrameType::kRefuse) {
    const absl::Status status = frame.GetStatus();
    // The receiver answered everything that it took before it refused.
    for (auto& [sequence, message] : on_wire_) message->sent_in_full_ = false;
    Shut(status);
  } else {
    OnAnswer(type, frame);
  }
  return frame.ok();
}

bool SendChannel::OnAck(uint64_t held, uint64_t credit_returned) {
  if (held < acked_ || held > next_sequence_ || credit_returned < credit_returned_ ||
      credit_returned > credit_spent_) {
    return false;
  }
  for (auto next = on_wire_.lower_bound(acked_); next != on_wire_.end() && next->first < held;) {
    Outgoing& message = *(next++)->second;
    if (message.state_ == Outgoing::State::kUnacked) Finish(message, {absl::OkStatus(), true});
  }
  acked_ = held;
  credit_returned_ = credit_returned;
  Release();
  return true;
}

void SendChannel::OnAnswer(FrameType type, FrameReader& frame) {
  const auto found = on_wire_.find(frame.Get<uint64_t>());
  if (!frame.ok() || found == on_wire_.end()) return;  // Withdrawn meanwhile.
  Outgoing& message = *found->second;
  if (type == FrameType::kReject) return Finish(message, {frame.GetStatus(), false});
  if (message.state_ == Outgoing::State::kUnacked) return;
  if (type == FrameType::kLanded) {
    if (message.sent_in_full_) Finish(message, {absl::OkStatus(), true});
    return;
  }
  if (message.state_ == Outgoing::State::kStreaming) std::erase(pulled_, message.number_);
  message.state_ = Outgoing::State::kAnnounced;
  message.offset_ = 0;
  message.sent_in_full_ = false;
  if (type == FrameType::kPull) {
    message.state_ = Outgoing::State::kStreaming;
    message.attempt_ = frame.Get<uint32_t>();
    pulled_.push_back(message.number_);
    link_->OfferChunks(id_);
  }
}

std::optional<size_t> SendChannel::SendChunk(Lane& lane, ByteBuffer& scratch) {
  while (!pulled_.empty() && !on_wire_.contains(pulled_.front())) pulled_.pop_front();
  if (pulled_.empty()) return std::nullopt;
  Outgoing& message = *on_wire_.at(pulled_.front());

  const uint64_t left = message.payload.size() - message.offset_;
  const size_t most = std::min<uint64_t>(left, lane.max_send_size());
  MutableBytes data = message.payload.RunAt(message.offset_);
  if (data.size() >= std::min(most, kShortestDirectRun) &&
      message.payload.size() <= lane.largest_in_place()) {
    in_lane_ = &message;
    data = data.first(std::min(most, data.size()));
  } else {
    scratch.clear();
    data = scratch.Extend(most);
    message.payload.Pack(message.offset_, data);
  }
  const ChunkHeader header{id_, message.attempt_, message.number_, message.offset_};
  message.offset_ += data.size();
  if (data.size() == left) {
    message.sent_in_full_ = true;
    pulled_.pop_front();
  }
  lane.SendChunk(header, data);
  return data.size();
}

void SendChannel::OnChunkSent() {
  Outgoing* message = std::exchange(in_lane_, nullptr);
  if (const std::optional<Outcome> outcome = std::exchange(in_lane_outcome_, std::nullopt)) {
    message->OnSent(outcome->status, outcome->may_have_arrived);
  }
}

void SendChannel::Withdraw(Outgoing& message, const absl::Status& status,
                           const absl::Status& for_peer) {
  const Outgoing::State state = message.state_;
  if (state == Outgoing::State::kAnnounced || state == Outgoing::State::kStreaming) {
    link_->Write(FrameType::kWithdraw, id_).Put(message.number_).PutStatus(for_peer);
  }
  Fail(message, status);
  if (state == Outgoing::State::kHeld) Release();
}

void SendChannel::Fail(Outgoing& message, const absl::Status& status) {
  Finish(message, {status, message.sent_in_full_});
}

void SendChannel::Finish(Outgoing& message, Outcome outcome) {
  if (message.state_ == Outgoing::State::kHeld) {
    Unhold(message);
  } else {
    on_wire_.erase(message.number_);
  }
  message.state_ = Outgoing::State::kFinished;
  if (in_lane_ != &message) return message.OnSent(outcome.status, outcome.may_have_arrived);
  in_lane_outcome_ = std::move(outcome);
  link_->ReclaimChunk();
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
