#include "runtime/calls/call_table.h"

#include "base/status.h"
#include "runtime/calls/peer_call.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxServedForOnePeer = 100'000;

}  // namespace

const std::shared_ptr<SendChannel>& CallLine::channel() {
  if (outbound_ == nullptr || outbound_->closed()) {
    outbound_ = table_.rendezvous_.OpenChannel(peer_, /*for_calls=*/true);
  }
  return outbound_;
}

int64_t CallLine::Add(PeerCall& call) {
  asked_.emplace_hint(asked_.end(), ++last_id_, &call);
  return last_id_;
}

void CallLine::OnArrival(std::unique_ptr<Arrival> arrival) {
  const Key& key = arrival->envelope.key;
  if (key.name == kAsk) return OnAsk(std::move(arrival));
  if (key.name == kCancel) {
    const auto served = served_.find(key.step);
    if (served != served_.end()) served->second->Fail(DecodeError(arrival->envelope.meta));
  } else if (const auto asked = asked_.find(key.step); asked != asked_.end()) {
    asked->second->OnAnswer(std::move(arrival));
  } else if (!arrival->eager()) {
    arrival->Reject(absl::AbortedError("the caller has given up"));
  }
}

void CallLine::OnAsk(std::unique_ptr<Arrival> ask) {
  const int64_t id = ask->envelope.key.step;
  if (served_.contains(id)) return;
  const auto call = std::make_shared<ServedCall>(table_.engine_, *this, std::move(ask));
  served_.emplace_hint(served_.end(), id, call.get());
  if (!call->Open()) return;
  if (served_.size() > kMaxServedForOnePeer) {
    return call->Fail(Error(absl::StatusCode::kResourceExhausted, "more than ",
                            kMaxServedForOnePeer, " of this worker's requests are waiting"));
  }
  for (CallService* service : table_.services_) {
    if (service->Serve(*call)) return;
  }
  call->Fail(
      absl::UnimplementedError("it does not know that request; it may be of an older release"));
}

Intake& CallLine::IntakeOf(const Arrival& arrival) {
  const Key& key = arrival.envelope.key;
  return key.name == kAsk ? served_.at(key.step)->intake() : asked_.at(key.step)->intake();
}

void CallLine::OnLanded(Arrival& arrival) {
  IntakeOf(arrival).End(absl::OkStatus(), absl::OkStatus());
}

void CallLine::OnWithdrawn(Arrival& arrival, const absl::Status& status) {
  IntakeOf(arrival).End(status, status);
}

void CallLine::OnLandingFailed(Arrival& arrival, const absl::Status& status) {
  IntakeOf(arrival).End(status, WithContext("the receiver failed", status));
}

void CallLine::OnSenderClosed(const absl::Status& status) {
  FailServed(status);
  while (!asked_.empty()) asked_.begin()->second->OnPeerLost(status);
}

void CallLine::FailServed(const absl::Status& status) {
  while (!served_.empty()) served_.begin()->second->Fail(status);
}

void CallLine::Shut(const absl::Status& status, const absl::Status& for_peer) {
  FailServed(for_peer);
  while (!asked_.empty()) asked_.begin()->second->Interrupt(status, for_peer);
  if (inbound_ != nullptr) inbound_->Refuse(status, for_peer);
  if (outbound_ != nullptr) outbound_->Close(status, for_peer);
}

CallLine& CallTable::LineTo(Peer& peer) {
  return lines_.try_emplace(&peer, *this, peer).first->second;
}

void CallTable::Attach(Peer& peer, const std::shared_ptr<ReceiveChannel>& channel) {
  CallLine& line = LineTo(peer);
  const absl::Status replaced = absl::AbortedError("the channel was replaced");
  if (line.inbound_ != nullptr) line.inbound_->Refuse(replaced, replaced);
  line.inbound_ = channel;
  channel->Attach(line);
}

void CallTable::OnLinkFailed(Peer& peer, const absl::Status& status) {
  const auto line = lines_.find(&peer);
  if (line == lines_.end()) return;
  line->second.FailServed(status);
  for (CallService* service : services_) service->OnCallerLost(peer.member_id, /*departed=*/false);
}

void CallTable::OnDeparted(Peer& peer, const absl::Status& status) {
  const auto line = lines_.find(&peer);
  if (line == lines_.end() || !peer.present()) return;
  line->second.Shut(status, status);
  for (CallService* service : services_) service->OnCallerLost(peer.member_id, /*departed=*/true);
}

void CallTable::BeginDraining() {
  for (CallService* service : services_) service->OnDraining();
}

void CallTable::Close(const absl::Status& status, const absl::Status& for_peers) {
  for (auto& [peer, line] : lines_) line.Shut(status, for_peers);
  for (CallService* service : services_) service->OnClosed(status);
}

size_t CallTable::CountUnfinished() const {
  size_t count = 0;
  for (const auto& [peer, line] : lines_) count += line.served_.size();
  for (const CallService* service : services_) count += service->CountUnfinished();
  return count;
}

}  // namespace tensorferry
