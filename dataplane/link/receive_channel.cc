#include "dataplane/link/receive_channel.h"

#include <algorithm>

#include "base/available_memory.h"
#include "base/exhaustion.h"
#include "dataplane/link/link.h"

namespace tensorferry {
namespace {

// How long a grant that is refused for a passing reason is asked for again.
constexpr Nanos kMaxGrantRetry = std::chrono::milliseconds(50);
// A spooled message is copied to its destination in one go, under the engine lock.
constexpr uint64_t kMaxSpool = uint64_t{4} << 30;
constexpr uint64_t kMaxUncheckedSpool = 16 << 20;
// Room for a few copies of the longest list of blocks.
constexpr size_t kMaxGrantData = 128 << 20;

bool HaveEnded(const GpuEvents& work) {
  return std::ranges::all_of(work,
                             [](const auto& event) { return event->Poll() == absl::OkStatus(); });
}

}  // namespace

IncomingMessage::IncomingMessage(ProgressEngine& engine, Envelope&& envelope, ByteBuffer bytes,
                                 Inbox& inbox)
    : IncomingMessage(engine, nullptr, std::move(envelope), 0, 0) {
  eager_ = true;
  kept_ = std::move(bytes);
  bytes_ = kept_.bytes();
  inbox_ = &inbox;
}

// NOLINTNEXTLINE(bugprone-exception-escape): a shared_ptr owns every Link.
IncomingMessage::~IncomingMessage() {
  bulk_.reset();
  if (spool_ != nullptr && writer_ != nullptr) {
    writer_->Release([still_written = std::make_shared<ByteBuffer>(std::move(kept_))] {});
  }
  if (channel_ != nullptr) channel_->Forget(*this);
}

bool IncomingMessage::channel_closed() const { return channel_ == nullptr || channel_->closed(); }

void IncomingMessage::KeepBytes() {
  if (!kept_.empty()) return;
  kept_.Append(bytes_);
  bytes_ = kept_.bytes();
}

void IncomingMessage::Pull(const Payload& destination) {
  if (spool_ != nullptr) {
    after_spool_ = &destination;
    return;
  }
  destination_ = &destination;
  refused_readers_ = 0;
  began_again_ = pull_owed_ = false;
  ++attempt_;
  // The first chunks of an early pull would not wait for the next poll.
  if (!eager_ && (destination.at_hand() || (early_pull_ && HaveEnded(destination.earlier_work))))
    return OnDestinationFree(absl::OkStatus());
  KeepBytes();
  stream_wait_.Start(engine_, destination.earlier_work,
                     std::bind_front(&IncomingMessage::OnDestinationFree, this));
}

void IncomingMessage::OnDestinationFree(const absl::Status& status) {
  stream_wait_.Cancel();
  if (!status.ok()) return inbox_->OnReceiveFailed(*this, status);
  // Only the sender can compare the sources of destinations that are the same memory.
  if (envelope.relay_id != 0 && may_relay_ && !eager_ && !channel_->closed() &&
      destination_->ties().empty()) {
    relay_ = inbox_->StartRelay(*this, *destination_);
    if (relay_ != nullptr) return;
  }
  if (!eager_) return RequestBytes();
  const absl::Status writable = destination_->CheckWritable(bytes_);
  if (!writable.ok()) return inbox_->OnReceiveFailed(*this, writable);
  writer().Write(0, bytes_);
  inbox_->OnReceived(*this);
}

void IncomingMessage::OnRelayed() {
  taken_ = envelope.payload_size;
  if (!channel_->closed()) channel_->FinishIfWhole(*this);
}

void IncomingMessage::OnRelayFailed() {
  began_again_ = started();
  relay_.reset();
  may_relay_ = false;
  RequestBytes();
}

void IncomingMessage::RequestBytes() {
  if (channel_->closed()) return;
  grant_start_ = {};
  Link& link = *channel_->link_;
  pull_owed_ = !link.is_connected();
  if (pull_owed_) return;
  if (destination_->any_gpu() != nullptr) {
    if (const absl::Status status = link.data_path().CheckMayStage(); !status.ok())
      return inbox_->OnReceiveFailed(*this, status);
  }
  const PullOptions options = link.PullOptionsFor(*destination_, refused_readers_);
  if (const std::optional<PullOptions> early = std::exchange(early_pull_, std::nullopt)) {
    if (early == options && destination_->ties().empty()) return link.engine().KeepAwake();
    ++attempt_;
  }
  if (options.takes_bulk) {
    bulk_ = link.carrier()->Receive({channel_->id_, attempt_, sequence_}, *destination_, *this);
    bulk_confirmed_ = false;
  } else {
    link.engine().KeepAwake();
  }
  FrameWriter pull = link.Write(FrameType::kPull, channel_->id_, channel_->IsBusyBefore(sequence_));
  pull.Put(sequence_).Put(attempt_).Put(options).Put<uint32_t>(destination_->ties().size());
  for (const auto& [ranges, error] : destination_->ties()) pull.Put(ranges);
}

void IncomingMessage::BeginAgain() {
  began_again_ = started();
  ++attempt_;
  taken_ = 0;
  awaits_confirmation_ = pull_owed_ = false;
  bulk_.reset();
  if (writer_ == nullptr) return RequestBytes();
  const std::shared_ptr<DestinationWriter> writer = writer_;
  writer->Restart(std::bind_front(&IncomingMessage::RequestBytes, this));
}

bool IncomingMessage::is_pulled() const { return channel_->PulledIn(sequence_, attempt_) == this; }

void IncomingMessage::OnStaged(StagedBytes bytes) {
  if (!is_pulled()) return;
  const absl::Status memory = destination_->CheckMemory(bytes.offset, bytes.buffer.bytes.size());
  memory.ok() ? writer().WriteStaged(bytes) : OnDestinationFailed(memory);
}

void IncomingMessage::OnWhole(bool needs_confirmation) {
  if (!is_pulled()) return;
  taken_ = envelope.payload_size;
  awaits_confirmation_ = needs_confirmation && !bulk_confirmed_;
  channel_->FinishIfWhole(*this);
}

void IncomingMessage::OnDestinationFailed(const absl::Status& status) {
  if (is_pulled()) inbox_->OnReceiveFailed(*this, status);
}

DestinationWriter& IncomingMessage::writer() {
  if (writer_ == nullptr) {
    writer_ = std::make_shared<DestinationWriter>(
        engine_, eager_ ? nullptr : channel_->link_->shared_from_this(), *destination_);
  }
  return *writer_;
}

void IncomingMessage::ReleaseDestination(std::function<void(const absl::Status&)> done) {
  after_spool_ = nullptr;
  if (spool_ != nullptr) return done(absl::OkStatus());
  bulk_.reset();
  destination_ = nullptr;
  stream_wait_.Cancel();
  if (relay_ != nullptr)
    return std::exchange(relay_, nullptr)->Release(std::bind_front(done, absl::OkStatus()));
  if (writer_ == nullptr) return done(absl::OkStatus());
  writer_->Release([writer = writer_.get(), done = std::move(done)] { done(writer->status()); });
}

void IncomingMessage::Unpull() {
  after_spool_ = nullptr;
  if (spool_ != nullptr) return;
  bulk_.reset();
  destination_ = nullptr;
  stream_wait_.Cancel();
  if (relay_ != nullptr && !relay_->started()) std::exchange(relay_, nullptr)->Release([] {});
  if (eager_ || channel_->closed()) return;
  channel_->link_->Write(FrameType::kUnpull, channel_->id_).Put(sequence_);
}

void IncomingMessage::Rewind(std::function<void(const absl::Status&)> done) {
  if (spool_ != nullptr) return ReleaseDestination(std::move(done));
  Unpull();
  taken_ = 0;
  awaits_confirmation_ = began_again_ = may_relay_ = false;
  ReleaseDestination(std::move(done));
  writer_.reset();  // Its writes keep it alive.
  if (!eager_ && !channel_closed()) StartSpooling();
}

void IncomingMessage::StartSpooling() {
  const uint64_t size = envelope.payload_size;
  if (size > kMaxUncheckedSpool && size > std::min(kMaxSpool, AvailableMemory() / 2)) return;
  if (!CatchExhaustion([&] { kept_.Extend(size); }).ok()) return;
  auto spool = std::make_unique<Payload>();
  spool->Append(StridedBytes(kept_.bytes()));
  Pull(*spool);
  spool_ = std::move(spool);
}

// From here on it is like a message that came whole.
void IncomingMessage::OnSpooled() {
  bulk_.reset();
  if (writer_ != nullptr) std::exchange(writer_, nullptr)->Release([] {});
  spool_.reset();
  destination_ = nullptr;
  taken_ = 0;
  began_again_ = false;
  eager_ = true;
  bytes_ = kept_.bytes();
  if (after_spool_ != nullptr) Pull(*std::exchange(after_spool_, nullptr));
}

void IncomingMessage::Reject(const absl::Status& status) {
  if (channel_closed()) return;
  channel_->link_->Write(FrameType::kReject, channel_->id_).Put(sequence_).PutStatus(status);
}

ReceiveChannel::ReceiveChannel(Link& link, uint32_t id, const ChannelRoute& route)
    : link_(&link),
      engine_(link.engine()),
      id_(id),
      route_(route),
      peer_incarnation_(link.peer().incarnation),
      transport_(link.transport()) {}

void ReceiveChannel::Attach(Inbox& inbox) {
  inbox_ = &inbox;
  for (auto& [sequence, arrival] : std::exchange(unattached_, {})) {
    arrival->inbox_ = inbox_;
    inbox.OnArrival(std::move(arrival));
  }
  if (next_sequence_ > 0) OweAck(/*for_message=*/false);
  if (sender_blocked_) inbox.OnSenderBlocked();
}

bool ReceiveChannel::OnFrame(FrameType type, FrameReader& frame) {
  if (type == FrameType::kMessage) {
    if (!OnMessage(frame)) return false;
    CheckIfSenderBlocked();
  } else if (type == FrameType::kWithdraw) {
    const auto found = announced_.find(frame.Get<uint64_t>());
    const absl::Status status = frame.GetStatus();
    if (frame.ok() && found != announced_.end()) Withdraw(*found->second, status);
  } else if (type == FrameType::kConfirm) {
    const auto sequence = frame.Get<uint64_t>();
    if (IncomingMessage* arrival = PulledIn(sequence, frame.Get<uint32_t>());
        arrival != nullptr && frame.ok()) {
      const bool read_all = arrival->writer_ != nullptr && !arrival->writer_->reading_grants();
      if (arrival->bulk_ == nullptr && !read_all) return false;
      arrival->bulk_confirmed_ = true;  // It can overtake the carrier's own report.
      arrival->awaits_confirmation_ = false;
      FinishIfWhole(*arrival);
    }
  } else if (type == FrameType::kDiffers) {
    const auto sequence = frame.Get<uint64_t>();
    IncomingMessage* arrival = PulledIn(sequence, frame.Get<uint32_t>());
    const auto place = frame.Get<uint32_t>();
    if (arrival != nullptr && frame.ok()) {
      const auto& ties = arrival->destination_->ties();
      if (place >= ties.size()) return false;
      inbox_->OnReceiveFailed(*arrival, absl::Status(ties[place].second));
    }
  } else if (type == FrameType::kBlocked) {
    sender_waits_ = frame.GetFlag();
    sender_blocked_ = false;
    wanted_.clear();
    CheckIfSenderBlocked();
  } else {
    const absl::Status status = frame.GetStatus();
    Inbox* inbox = inbox_;
    Shut(status);
    if (inbox != nullptr) inbox->OnSenderClosed(status);
  }
  return frame.ok();
}

// Naming every key that a receive waits for is costly, and needless while receives free the credit.
// With half of it free, an acknowledgement is sure to return some.
void ReceiveChannel::CheckIfSenderBlocked() {
  if (!sender_waits_ || sender_blocked_ || closed()) return;
  sender_blocked_ = held_bytes() >= link_->own_budget() / 2;
  if (sender_blocked_ && inbox_ != nullptr) inbox_->OnSenderBlocked();
}

bool ReceiveChannel::OnMessage(FrameReader& frame) {
  const auto form = frame.Get<Form>();
  std::optional<Envelope> envelope = Envelope::Read(frame);
  if (!envelope || form > Form::kPulled) return false;
  if ((envelope->kind == Envelope::Kind::kCall) != (route_.for_calls != 0)) return false;
  const bool is_end = envelope->kind == Envelope::Kind::kEndOfStream;
  const Bytes bytes = frame.Take(form == Form::kEager ? envelope->payload_size : 0);
  const auto early_pull =
      form == Form::kPulled ? std::optional(frame.GetPullOptions()) : std::nullopt;
  if (!frame.ok() || (early_pull && early_pull->takes_bulk) || (is_end && form != Form::kEager))
    return false;

  if (form == Form::kWanted) {
    wanted_.erase(envelope->key);
  } else if (!is_end && credit_taken_ - credit_reported_ >= link_->own_budget()) {
    return false;
  }
  const uint64_t cost = CreditCost(*envelope, frame.frame_size());
  credit_taken_ += cost;
  const uint64_t sequence = next_sequence_++;
  auto arrival = std::make_unique<IncomingMessage>(engine_, shared_from_this(),
                                                   *std::move(envelope), sequence, cost);
  arrival->eager_ = form == Form::kEager;
  arrival->bytes_ = bytes;
  arrival->inbox_ = inbox_;
  arrival->early_pull_ = early_pull;
  link_->data_path().meters().copied_bytes += bytes.size();
  if (form != Form::kEager) announced_.emplace_hint(announced_.end(), sequence, arrival.get());

  if (inbox_ == nullptr) {
    arrival->KeepBytes();
    unattached_.emplace(sequence, std::move(arrival));
  } else {
    inbox_->OnArrival(std::move(arrival));
    form == Form::kEager ? OweAck(/*for_message=*/true) : link_->QueueAck(id_, ack_owed_);
  }
  // Unless the early pull was taken up at once, its first chunks are missed.
  if (const auto found = early_pull ? announced_.find(sequence) : announced_.end();
      found != announced_.end() && std::exchange(found->second->early_pull_, std::nullopt)) {
    found->second->attempt_ = 2;
  }
  return true;
}

bool ReceiveChannel::IsBusyBefore(uint64_t sequence) const {
  if (announced_.size() <= kCoalesceFrom) return false;
  const auto& [oldest, arrival] = *announced_.begin();
  return oldest + kCoalesceFrom <= sequence && arrival->destination_ != nullptr;
}

IncomingMessage* ReceiveChannel::PulledIn(uint64_t sequence, uint32_t attempt) const {
  const auto found = announced_.find(sequence);
  if (found == announced_.end()) return nullptr;
  IncomingMessage* arrival = found->second;
  const bool pulled = arrival->destination_ != nullptr && !arrival->waits_for_stream() &&
                      arrival->relay_ == nullptr;
  return pulled && arrival->attempt_ == attempt ? arrival : nullptr;
}

bool ReceiveChannel::OnChunk(const ChunkHeader& header, Bytes data, const GrantHold& grant) {
  IncomingMessage* arrival = PulledIn(header.sequence, header.attempt);
  if (arrival == nullptr) return true;  // Rejected or taken back meanwhile.
  if (arrival->bulk_ != nullptr) {      // The sender does without its carrier, from the first byte.
    arrival->bulk_.reset();
    arrival->taken_ = 0;
    arrival->awaits_confirmation_ = false;
  }
  ByteBuffer whole_grant;
  if (header.granted == ChunkHeader::kGrantContinues || !arrival->grant_start_.empty()) {
    if (header.granted == 0 || arrival->grant_start_.size() > kMaxGrantData) return false;
    if (!data.empty()) arrival->grant_start_.Append(data);
    if (!header.is_grant()) return true;
    whole_grant = std::exchange(arrival->grant_start_, {});
    data = whole_grant.bytes();
  }
  const uint64_t size = header.granted > 0 ? header.granted : data.size();
  if (header.offset != arrival->taken_ || size > arrival->envelope.payload_size - arrival->taken_)
    return false;

  if (absl::Status memory = arrival->destination_->CheckMemory(header.offset, size); !memory.ok()) {
    return inbox_->OnReceiveFailed(*arrival, memory), true;
  }
  if (header.granted > 0) {
    FrameReader fields(data);
    const auto mechanism = fields.Get<ReadMechanism>();
    if (!fields.ok() || static_cast<size_t>(mechanism) >= std::size(kReadMechanisms)) return false;
    RemoteReader* reader = link_->data_path().reader(mechanism);
    if (reader == nullptr) return false;
    arrival->awaits_confirmation_ = true;
    const RemoteBytes from{size, fields.rest()};
    const auto on_failure = [this, arrival,
                             mechanism](const DestinationWriter::Outcome& outcome) REQUIRES_ENGINE {
      outcome.ok() ? PullAgain(*arrival, mechanism, *outcome)
                   : inbox_->OnReceiveFailed(*arrival, outcome.status());
    };
    const auto taken = arrival->writer().Read(*reader, from, header.offset, grant, on_failure);
    if (!taken.ok() || taken->size < size) return on_failure(taken), true;
  } else if (arrival->writer_ == nullptr && arrival->destination_->any_gpu() == nullptr &&
             arrival->destination_->PreferredPieceAt(header.offset) <= size) {
    arrival->destination_->Unpack(header.offset, data);
  } else {
    arrival->writer().Write(header.offset, data);
  }
  if (header.granted == 0) link_->data_path().meters().copied_bytes += size;
  arrival->taken_ += size;
  FinishIfWhole(*arrival);
  return true;
}

void ReceiveChannel::PullAgain(IncomingMessage& arrival, ReadMechanism mechanism,
                               const RemoteReader::Started& refusal) {
  bool retries = refusal.temporary != nullptr;
  arrival.first_refusal_ = std::min(arrival.first_refusal_, Now());
  LinkPath& path = link_->data_path();
  if (retries && path.allows_staging() && Now() - arrival.first_refusal_ > kMaxGrantRetry) {
    path.NoteCopying(absl::UnavailableError(refusal.temporary));
    retries = false;
  }
  if (!retries && !refusal.at_once) arrival.refused_readers_ |= BitOf(mechanism);
  arrival.BeginAgain();
}

void ReceiveChannel::VoidPulls() {
  for (const auto& [sequence, arrival] : announced_) {
    if (!arrival->is_pulled()) continue;
    arrival->refused_readers_ = 0;
    arrival->BeginAgain();
  }
}

void ReceiveChannel::OnReconnected() {
  if (closed()) return;
  transport_ = link_->transport();
  // A pull that fails at once may end other messages too.
  for (auto next = announced_.begin(); next != announced_.end();) {
    const auto [sequence, arrival] = *next;
    if (arrival->pull_owed_ && arrival->is_pulled()) arrival->RequestBytes();
    next = announced_.upper_bound(sequence);
  }
}

void ReceiveChannel::FinishIfWhole(IncomingMessage& arrival) {
  if (arrival.taken_ < arrival.envelope.payload_size || arrival.awaits_confirmation_) return;
  if (arrival.writer_ != nullptr && !arrival.writer_->status().ok()) {
    return inbox_->OnReceiveFailed(arrival, absl::Status(arrival.writer_->status()));
  }
  const Payload& destination = *arrival.destination_;
  if (absl::Status memory = destination.CheckMemory(0, destination.size()); !memory.ok()) {
    return inbox_->OnReceiveFailed(arrival, memory);
  }
  link_->Write(FrameType::kReceived, id_).Put(arrival.sequence_);
  if (arrival.spool_ == nullptr) return inbox_->OnReceived(arrival);
  announced_.erase(arrival.sequence_);
  arrival.OnSpooled();
}

void ReceiveChannel::SetWanted(const Key& key, bool wanted) {
  if (wanted ? !wanted_.insert(key).second : wanted_.erase(key) == 0) return;
  FrameWriter frame = link_->Write(FrameType::kWant, id_);
  key.Write(frame.Put<uint8_t>(wanted ? 1 : 0));
}

void ReceiveChannel::Withdraw(IncomingMessage& arrival, const absl::Status& status) {
  announced_.erase(arrival.sequence_);
  if (inbox_ != nullptr) return inbox_->OnWithdrawn(arrival, status);
  unattached_.erase(uint64_t{arrival.sequence_});
}

void ReceiveChannel::Forget(const IncomingMessage& arrival) {
  if (!arrival.eager_) announced_.erase(arrival.sequence_);
  credit_freed_ += arrival.cost_;
  // Less than this rides on the next acknowledgement, and cannot starve a posted receive.
  if (!closed() && credit_freed_ - credit_reported_ >= link_->own_budget() / 4) {
    OweAck(/*for_message=*/false);
  }
}

void ReceiveChannel::OweAck(bool for_message) {
  link_->QueueAck(id_, ack_owed_);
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
  unattached_.clear();
  inbox_ = nullptr;
}

}  // namespace tensorferry
