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
  ++attempt_;
  const bool scattered = destination.HasRunsShorterThan(kShortestDirectRun);
  if (scattered && !channel_->closed() && channel_->link_->fetcher() != nullptr) {
    channel_->link_->NoteCopying(
        absl::UnimplementedError("a destination is strided in runs under 32 KiB"));
  }
  WritePull(/*may_offer=*/!scattered);
}

void Arrival::WritePull(bool may_offer) {
  if (channel_->closed()) return;
  channel_->link_->Write(FrameType::kPull, channel_->id_)
      .Put(sequence_)
      .Put(attempt_)
      .Put<uint8_t>(may_offer ? 1 : 0);
  channel_->link_->engine().KeepAwake();
}

void Arrival::ReleaseDestination(std::function<void()> done) {
  destination_ = nullptr;
  if (fetches_ == nullptr || fetches_->pending == 0) return done();
  fetches_->then = std::move(done);
  fetches_->reclaim = fetches_->link->Reclaim();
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
  } else if (type == FrameType::kConfirm) {
    const auto sequence = frame.Get<uint64_t>();
    if (Arrival* arrival = PulledIn(sequence, frame.Get<uint32_t>());
        arrival != nullptr && frame.ok()) {
      if (arrival->fetches_ == nullptr || arrival->fetches_->pending > 0) return false;
      arrival->awaits_confirmation_ = false;
      LandIfWhole(*arrival);
    }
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

Arrival* ReceiveChannel::PulledIn(uint64_t sequence, uint32_t attempt) const {
  const auto found = announced_.find(sequence);
  if (found == announced_.end()) return nullptr;
  Arrival* arrival = found->second;
  return arrival->destination_ != nullptr && arrival->attempt_ == attempt ? arrival : nullptr;
}

bool ReceiveChannel::OnChunk(const ChunkHeader& header, Bytes data,
                             const std::shared_ptr<void>& fetched) {
  Arrival* arrival = PulledIn(header.sequence, header.attempt);
  if (arrival == nullptr) return true;  // Rejected or taken back meanwhile.
  const uint64_t size = header.offered > 0 ? header.offered : data.size();
  if (header.offset != arrival->taken_ || size > arrival->envelope.payload_size - arrival->taken_)
    return false;

  if (header.offered == 0) {
    arrival->destination_->Unpack(header.offset, data);
    arrival->taken_ += size;
    LandIfWhole(*arrival);
    return true;
  }
  if (data.size() <= sizeof(uint64_t)) return false;
  const Bytes key = data.subspan(sizeof(uint64_t));
  Fetch(
      *arrival,
      {FrameReader(data).Get<uint64_t>(), {reinterpret_cast<const char*>(key.data()), key.size()}},
      size, fetched);
  return true;
}

void ReceiveChannel::Fetch(Arrival& arrival, RemoteBytes from, uint64_t size,
                           const std::shared_ptr<void>& fetched) {
  Fetcher& fetcher = *link_->fetcher();
  if (arrival.fetches_ == nullptr) {
    arrival.fetches_ = std::make_shared<Arrival::Fetches>();
    arrival.fetches_->link = link_;
    arrival.fetches_->pins = std::make_unique<PayloadPins>(fetcher.pinner(), *arrival.destination_);
  }
  arrival.awaits_confirmation_ = true;
  for (const uint64_t end = arrival.taken_ + size; arrival.taken_ < end;) {
    MutableBytes to = arrival.destination_->RunAt(arrival.taken_);
    absl::StatusOr<std::shared_ptr<PinnedRange>> pinned = arrival.fetches_->pins->At(to);
    if (!pinned.ok()) {
      link_->NoteCopying(pinned.status());
      return PullAgainWithoutOffers(arrival);
    }
    to = (*pinned)->Clip(to.first(std::min<uint64_t>(to.size(), end - arrival.taken_)));
    ++arrival.fetches_->pending;
    fetcher.Fetch(from, to, *std::move(pinned), [fetches = arrival.fetches_, fetched] {
      fetches->link->NoteBulkProgress();
      if (--fetches->pending > 0) return;
      fetches->reclaim.reset();
      if (const auto then = std::exchange(fetches->then, nullptr)) then();
    });
    from.address += to.size();
    arrival.taken_ += to.size();
  }
}

void ReceiveChannel::PullAgainWithoutOffers(Arrival& arrival) {
  ++arrival.attempt_;
  arrival.taken_ = 0;
  arrival.awaits_confirmation_ = false;
  // Not before the reads that nobody will confirm have ended. Releasing the destination replaces
  // it.
  const auto pull = [&arrival] { arrival.WritePull(/*may_offer=*/false); };
  if (arrival.fetches_->pending == 0) return pull();
  arrival.fetches_->then = pull;
}

void ReceiveChannel::LandIfWhole(Arrival& arrival) {
  if (arrival.taken_ < arrival.envelope.payload_size || arrival.awaits_confirmation_) return;
  link_->Write(FrameType::kLanded, id_).Put(arrival.sequence_);
  inbox_->OnLanded(arrival);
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
