#include "dataplane/receive_channel.h"

#include "dataplane/link.h"

namespace tensorferry {

Arrival::~Arrival() { channel_->Forget(*this); }

bool Arrival::channel_closed() const { return channel_->closed(); }

void Arrival::KeepBytes() {
  if (!kept_.empty()) return;
  kept_.Append(bytes_);
  bytes_ = kept_.bytes();
}

void Arrival::Pull(const Payload& destination) {
  destination_ = &destination;
  if (channel_->closed()) return;
  channel_->link_->Write(FrameType::kPull, channel_->id_).Put(sequence_).Put(++attempt_);
  channel_->link_->engine().KeepAwake();
}

void Arrival::Unpull() {
  destination_ = nullptr;
  if (!channel_->closed()) channel_->link_->Write(FrameType::kUnpull, channel_->id_).Put(sequence_);
}

void Arrival::Reject(const absl::Status& status) {
  if (channel_->closed()) return;
  channel_->link_->Write(FrameType::kReject, channel_->id_).Put(sequence_).PutStatus(status);
}

ReceiveChannel::ReceiveChannel(Link& link, uint32_t id, const ChannelRoute& route)
    : link_(&link), id_(id), route_(route), peer_incarnation_(link.peer().incarnation) {}

void ReceiveChannel::Attach(Inbox& inbox) {
  inbox_ = &inbox;
  for (auto& [sequence, arrival] : std::exchange(early_, {})) inbox.OnArrival(std::move(arrival));
  if (next_sequence_ > 0) OweAck(/*for_message=*/false);
  if (sender_blocked_) inbox.OnSenderBlocked();
}

bool ReceiveChannel::OnFrame(FrameType type, FrameReader& frame) {
  if (type == FrameType::kMessage) return OnMessage(frame);
  if (type == FrameType::kWithdraw) {
    const auto found = announced_.find(frame.Get<uint64_t>());
    const absl::Status status = frame.GetStatus();
    if (frame.ok() && found != announced_.end()) Withdraw(*found->second, status);
  } else if (type == FrameType::kBlocked) {
    sender_blocked_ = frame.GetFlag();
    wanted_.clear();
    if (sender_blocked_ && inbox_ != nullptr) inbox_->OnSenderBlocked();
  } else {
    const absl::Status status = frame.GetStatus();
    Inbox* inbox = inbox_;
    Shut(status);
    if (inbox != nullptr) inbox->OnSenderClosed(status);
  }
  return frame.ok();
}

bool ReceiveChannel::OnMessage(FrameReader& frame) {
  const auto form = frame.Get<Form>();
  std::optional<Envelope> envelope = Envelope::Read(frame);
  if (!envelope || form > Form::kGranted) return false;
  const bool is_end = envelope->kind == Envelope::Kind::kEndOfStream;
  const Bytes bytes = frame.Take(form == Form::kEager ? envelope->payload_size : 0);
  if (!frame.ok() || (is_end && form != Form::kEager)) return false;

  if (form == Form::kGranted) {
    wanted_.erase(envelope->key);
  } else if (!is_end && credit_taken_ - credit_reported_ >= link_->own_budget()) {
    return false;
  }
  const uint64_t cost = CreditCost(*envelope, frame.frame_size());
  credit_taken_ += cost;
  const uint64_t sequence = next_sequence_++;
  auto arrival =
      std::make_unique<Arrival>(shared_from_this(), *std::move(envelope), sequence, cost);
  arrival->eager_ = form == Form::kEager;
  arrival->bytes_ = bytes;
  if (form != Form::kEager) announced_.emplace_hint(announced_.end(), sequence, arrival.get());

  if (inbox_ == nullptr) {
    arrival->KeepBytes();
    early_.emplace(sequence, std::move(arrival));
    return true;
  }
  inbox_->OnArrival(std::move(arrival));
  if (form == Form::kEager) {
    OweAck(/*for_message=*/true);
  } else {
    link_->AddToNextPacket(id_, ack_owed_);
  }
  return true;
}

bool ReceiveChannel::OnChunk(const ChunkHeader& header, Bytes data) {
  const auto found = announced_.find(header.sequence);
  if (found == announced_.end()) return true;  // Rejected meanwhile.
  Arrival& arrival = *found->second;
  if (arrival.destination_ == nullptr || header.attempt != arrival.attempt_) return true;
  const uint64_t left = arrival.envelope.payload_size - arrival.landed_;
  if (header.offset != arrival.landed_ || data.size() > left) return false;

  arrival.destination_->Unpack(header.offset, data);
  arrival.landed_ += data.size();
  if (data.size() == left) {
    link_->Write(FrameType::kLanded, id_).Put(header.sequence);
    inbox_->OnLanded(arrival);
  }
  return true;
}

void ReceiveChannel::SetWanted(const Key& key, bool wanted) {
  if (wanted ? !wanted_.insert(key).second : wanted_.erase(key) == 0) return;
  FrameWriter frame = link_->Write(FrameType::kWant, id_);
  key.Write(frame.Put<uint8_t>(wanted ? 1 : 0));
}

void ReceiveChannel::Withdraw(Arrival& arrival, const absl::Status& status) {
  announced_.erase(arrival.sequence_);
  if (inbox_ != nullptr) return inbox_->OnWithdrawn(arrival, status);
  early_.erase(uint64_t{arrival.sequence_});
}

void ReceiveChannel::Forget(const Arrival& arrival) {
  if (!arrival.eager_) announced_.erase(arrival.sequence_);
  credit_freed_ += arrival.cost_;
  // Less than this rides on the next acknowledgement, and cannot starve a posted receive.
  if (!closed() && credit_freed_ - credit_reported_ >= link_->own_budget() / 4) {
    OweAck(/*for_message=*/false);
  }
}

void ReceiveChannel::OweAck(bool for_message) {
  link_->AddToNextPacket(id_, ack_owed_);
  for_message ? link_->FlushAck() : link_->Flush();
}

void ReceiveChannel::WriteAck() {
  if (!std::exchange(ack_owed_, false)) return;
  credit_reported_ = credit_freed_;
  const uint64_t held = inbox_ != nullptr ? next_sequence_ : 0;
  link_->Append(FrameType::kAck, id_).Put(held).Put(credit_reported_);
}

void ReceiveChannel::Refuse(const absl::Status& status, const absl::Status& for_peer) {
  if (closed()) return;
  WriteAck();
  link_->Write(FrameType::kRefuse, id_).PutStatus(for_peer);
  Shut(status);
}

void ReceiveChannel::Shut(const absl::Status& status) {
  sender_blocked_ = false;
  std::exchange(link_, nullptr)->RemoveReceiveChannel(id_);
  // Newest first, so that no receive is handed a message that is about to go.
  while (!announced_.empty()) Withdraw(*announced_.rbegin()->second, status);
  early_.clear();
  inbox_ = nullptr;
}

}  // namespace tensorferry
