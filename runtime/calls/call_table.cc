#include "runtime/calls/call_table.h"

#include "base/status.h"
#include "runtime/calls/peer_call.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxServedForOnePeer = 100'000;

}  // namespace

const std::shared_ptr<SendChannel>& PeerCallTable::channel() {
  if (outbound_ == nullptr || outbound_->closed()) {
    outbound_ = session_calls_.rendezvous_.OpenChannel(peer_, /*for_calls=*/true);
  }
  return outbound_;
}

int64_t PeerCallTable::Add(PeerCall& call) {
  outgoing_.emplace_hint(outgoing_.end(), ++last_id_, &call);
  return last_id_;
}

void PeerCallTable::OnArrival(std::unique_ptr<IncomingMessage> arrival) {
  const Key& key = arrival->envelope.key;
  if (key.name == kRequestPart) return OnRequest(std::move(arrival));
  if (key.name == kCancelPart) {
    const auto served = served_.find(key.step);
    if (served != served_.end()) served->second->Fail(DecodeError(arrival->envelope.meta));
  } else if (const auto call = outgoing_.find(key.step); call != outgoing_.end()) {
    call->second->OnAnswer(std::move(arrival));
  } else if (!arrival->eager()) {
    arrival->Reject(absl::AbortedError("the caller has given up"));
  }
}

void PeerCallTable::OnRequest(std::unique_ptr<IncomingMessage> arrival) {
  const int64_t id = arrival->envelope.key.step;
  if (served_.contains(id)) return;
  const auto call =
      std::make_shared<ServedCall>(session_calls_.rendezvous_.engine(), *this, std::move(arrival));
  served_.emplace_hint(served_.end(), id, call.get());
  if (!call->Open()) return;
  if (served_.size() > kMaxServedForOnePeer) {
    return call->Fail(Error(absl::StatusCode::kResourceExhausted, "more than ",
                            kMaxServedForOnePeer, " of this worker's requests are waiting"));
  }
  for (CallService* service : session_calls_.services_) {
    if (service->Serve(*call)) return;
  }
  call->Fail(
      absl::UnimplementedError("it does not know that request; it may be of an older release"));
}

PayloadReceiver& PeerCallTable::ReceiverOf(const IncomingMessage& arrival) {
  const Key& key = arrival.envelope.key;
  return key.name == kRequestPart ? served_.at(key.step)->receiver()
                                  : outgoing_.at(key.step)->receiver();
}

void PeerCallTable::OnReceived(IncomingMessage& arrival) {
  ReceiverOf(arrival).End(absl::OkStatus(), absl::OkStatus());
}

void PeerCallTable::OnWithdrawn(IncomingMessage& arrival, const absl::Status& status) {
  ReceiverOf(arrival).End(status, status);
}

void PeerCallTable::OnReceiveFailed(IncomingMessage& arrival, const absl::Status& status) {
  ReceiverOf(arrival).End(status, WithContext("the receiver failed", status));
}

void PeerCallTable::OnSenderClosed(const absl::Status& status) {
  FailServed(status);
  while (!outgoing_.empty()) outgoing_.begin()->second->OnPeerLost(status);
}

void PeerCallTable::FailServed(const absl::Status& status) {
  while (!served_.empty()) served_.begin()->second->Fail(status);
}

void PeerCallTable::Close(const absl::Status& status, const absl::Status& for_peer) {
  FailServed(for_peer);
  while (!outgoing_.empty()) outgoing_.begin()->second->Interrupt(status, for_peer);
  if (inbound_ != nullptr) inbound_->Refuse(status, for_peer);
  if (outbound_ != nullptr) outbound_->Close(status, for_peer);
}

PeerCallTable& CallTable::TableFor(Peer& peer) {
  return by_peer_.try_emplace(&peer, *this, peer).first->second;
}

void CallTable::Attach(Peer& peer, const std::shared_ptr<ReceiveChannel>& channel) {
  PeerCallTable& table = TableFor(peer);
  const absl::Status replaced = absl::AbortedError("the channel was replaced");
  if (table.inbound_ != nullptr) table.inbound_->Refuse(replaced, replaced);
  table.inbound_ = channel;
  channel->Attach(table);
}

void CallTable::OnLinkFailed(Peer& peer, const absl::Status& status) {
  const auto table = by_peer_.find(&peer);
  if (table == by_peer_.end()) return;
  table->second.FailServed(status);
  for (CallService* service : services_) service->OnCallerLost(peer.member_id, /*departed=*/false);
}

void CallTable::OnDeparted(Peer& peer, const absl::Status& status) {
  const auto table = by_peer_.find(&peer);
  if (table == by_peer_.end() || !peer.present()) return;
  table->second.Close(status, status);
  for (CallService* service : services_) service->OnCallerLost(peer.member_id, /*departed=*/true);
}

void CallTable::BeginDraining() {
  for (CallService* service : services_) service->OnDraining();
}

void CallTable::Close(const absl::Status& status, const absl::Status& for_peers) {
  for (auto& [peer, table] : by_peer_) table.Close(status, for_peers);
  for (CallService* service : services_) service->OnClosed(status);
}

size_t CallTable::CountUnfinished() const {
  size_t count = 0;
  for (const auto& [peer, table] : by_peer_) count += table.served_.size();
  for (const CallService* service : services_) count += service->CountUnfinished();
  return count;
}

}  // namespace tensorferry
