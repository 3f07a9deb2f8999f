#include "runtime/rendezvous/rendezvous.h"

#include "base/status.h"
#include "runtime/broadcast/relay.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxParsedNames = 1 << 16;

Endpoint MakeAnyone(const std::string& session) {
  auto anyone = std::make_shared<Peer>();
  anyone->session = session;
  anyone->text = "any worker";
  anyone->is_anyone = true;
  return {anyone, std::nullopt};
}

// Visits the peer's operations, any of which `visit` may finish.
template <typename Visit>
void ForEachOperation(const Peer& peer, Visit visit) REQUIRES_ENGINE {
  // Finished operations stay alive until the lock is released.
  for (Operation* operation : std::vector(peer.operations.begin(), peer.operations.end())) {
    if (!operation->done()) visit(*operation);
  }
}

}  // namespace

// Passes what one peer's channel delivers to the match table.
class Rendezvous::PeerInbox : public Inbox {
 public:
  PeerInbox(Rendezvous& rendezvous, Peer& peer) : rendezvous_(rendezvous), peer_(peer) {}

  void OnArrival(std::unique_ptr<IncomingMessage> arrival) override REQUIRES_ENGINE {
    const absl::Status aborted = rendezvous_.CheckStep(arrival->envelope.key.step);
    if (!aborted.ok() && arrival->envelope.kind != Envelope::Kind::kEndOfStream) {
      return arrival->Reject(rendezvous_.StepAbortedForPeer(aborted));
    }
    rendezvous_.matches_.Arrive(peer_, std::move(arrival));
  }
  void OnReceived(IncomingMessage& arrival) override REQUIRES_ENGINE {
    rendezvous_.matches_.OnReceived(peer_, arrival);
  }
  void OnReceiveFailed(IncomingMessage& arrival, const absl::Status& status) override
      REQUIRES_ENGINE {
    rendezvous_.matches_.OnReceiveFailed(peer_, arrival, status);
  }
  void OnWithdrawn(IncomingMessage& arrival, const absl::Status& status) override REQUIRES_ENGINE {
    rendezvous_.matches_.OnWithdrawn(peer_, arrival, status);
  }
  std::shared_ptr<RelayedPull> StartRelay(IncomingMessage& arrival,
                                          const Payload& destination) override REQUIRES_ENGINE {
    auto relay = std::make_shared<Relay>(rendezvous_.engine_.shared_from_this(), rendezvous_.port_,
                                         peer_.text, arrival, destination);
    rendezvous_.relays_.Add(relay);
    relay->Begin();
    return relay;
  }
  void OnSenderBlocked() override REQUIRES_ENGINE { rendezvous_.matches_.OnSenderBlocked(peer_); }
  void OnSenderClosed(const absl::Status& status) override REQUIRES_ENGINE {
    rendezvous_.NotifyLost(peer_, status);
  }

 private:
  Rendezvous& rendezvous_;
  Peer& peer_;
};

Rendezvous::Rendezvous(ProgressEngine& engine, LinkManager& links, std::string session,
                       uint64_t member_id, const DeviceManager& devices)
    : engine_(engine),
      links_(links),
      session_(std::move(session)),
      member_id_(member_id),
      devices_(devices),
      anyone_(MakeAnyone(session_)),
      matches_(engine_, *anyone_.peer),
      calls_(*this),
      forget_timer_(engine_, [this]() REQUIRES_ENGINE { ForgetOldPeers(); }),
      port_(std::make_shared<SessionPort>(*this, session_)) {}

// Starting operations.

absl::Status Rendezvous::Send(SendOperation& send, const std::string& to, absl::Duration timeout) {
  FERRY_RETURN_IF_ERROR(send.CheckDevices(devices_));
  return Begin(send, to, timeout);
}

absl::Status Rendezvous::Begin(Operation& operation, const std::string& peer,
                               absl::Duration timeout) {
  return draining_ ? ShuttingDown() : Continue(operation, peer, timeout);
}

absl::Status Rendezvous::Continue(Operation& operation, const std::string& peer,
                                  absl::Duration timeout) {
  if (const auto step = operation.step()) FERRY_RETURN_IF_ERROR(CheckStep(*step));
  FERRY_ASSIGN_OR_RETURN(const Endpoint* endpoint, Resolve(peer));
  operation.Begin(*this, *endpoint, timeout);
  Dispatch(operation);
  return absl::OkStatus();
}

absl::Status Rendezvous::Receive(ReceiveOperation& receive, const RecvOptions& options,
                                 absl::Duration timeout) {
  FERRY_RETURN_IF_ERROR(CheckStep(options.step));
  FERRY_RETURN_IF_ERROR(receive.BindDevices(devices_, options.device));
  const Endpoint* endpoint = &anyone_;
  if (const auto known = parsed_names_.find(options.source); known != parsed_names_.end()) {
    endpoint = &known->second;
  } else if (options.source != kAny) {
    FERRY_ASSIGN_OR_RETURN(std::optional<WorkerFilter> filter, WorkerFilter::Parse(options.source));
    if (filter) {
      receive.SetFilter(*std::move(filter));
    } else {
      FERRY_ASSIGN_OR_RETURN(endpoint, Resolve(options.source));
    }
  }
  receive.Begin(*this, *endpoint, timeout);
  // What a peer delivered before it departed can still be received.
  if (!endpoint->peer->departure.ok() || draining_) matches_.Rematch();
  matches_.Post(receive);
  if (draining_ && !receive.done() && !receive.has_message())
    receive.Interrupt(ShuttingDown(), ShuttingDown());
  if (!receive.done()) Dispatch(receive);
  return absl::OkStatus();
}

absl::Status Rendezvous::PutBack(ReceiveOperation& receive, ByteBuffer bytes) {
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Peer> source, receive.TakeSource());
  if (source != nullptr && CheckStep(receive.key().step).ok()) {
    matches_.PutBack(receive, *source, std::move(bytes));
  }
  return absl::OkStatus();
}

void Rendezvous::Dispatch(Operation& operation) {
  const Peer& peer = operation.peer();
  if (peer.present()) return operation.OnPeerPresent();
  if (!peer.departure.ok()) operation.OnPeerLost(peer.departure);
}

absl::StatusOr<const Endpoint*> Rendezvous::Resolve(const std::string& text) {
  if (const auto found = parsed_names_.find(text); found != parsed_names_.end())
    return &found->second;
  if (text == kAny) return Invalid("only a receive can take any worker as its peer");
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
  FERRY_ASSIGN_OR_RETURN(const WorkerName worker, name.worker());
  FERRY_ASSIGN_OR_RETURN(const std::optional<DeviceId> device, name.device());
  if (text.find('*') != std::string::npos) return Invalid("only filters have wildcards");
  if (parsed_names_.size() == kMaxParsedNames) parsed_names_.clear();
  return &(parsed_names_[text] = {PeerNamed(worker), device});
}

std::shared_ptr<Peer> Rendezvous::PeerNamed(const WorkerName& name) {
  std::shared_ptr<Peer>& peer = peers_[name];
  if (peer == nullptr) {
    peer = std::make_shared<Peer>();
    peer->session = session_;
    peer->name = name;
    peer->text = name.ToString();
    peer->inbox = std::make_unique<PeerInbox>(*this, *peer);
    ScheduleForgetting();
  }
  return peer;
}

// A tenth more than is kept may gather, so that each search serves many departures.
void Rendezvous::ScheduleForgetting() {
  if (peers_.size() - present_.size() > absent_peers_kept_ + absent_peers_kept_ / 10)
    forget_timer_.Set(Instant());
}

// A peer stays for as long as an operation waits for it, or a message from it is unreceived.
void Rendezvous::ForgetOldPeers() {
  const absl::flat_hash_set<const Peer*> sources = matches_.Sources();
  std::vector<Peer*> idle;
  for (const auto& [name, peer] : peers_) {
    if (!peer->present() && peer->operations.empty() && !sources.contains(peer.get()))
      idle.push_back(peer.get());
  }
  std::ranges::sort(idle, {}, &Peer::absent_since);
  idle.resize(idle.size() - std::min(idle.size(), kDepartedPeersKept));
  matches_.Forget({idle.begin(), idle.end()});
  parsed_names_.clear();
  for (Peer* peer : idle) {
    peer->forgotten = true;
    calls_.Forget(*peer);
    engine_.Retire(peers_.extract(peer->name).mapped());
  }
  absent_peers_kept_ = std::max(kDepartedPeersKept, peers_.size() - present_.size());
}

// Links and channels.

Link& Rendezvous::LinkTo(Peer& peer) {
  if (peer.link == nullptr) {
    peer.link = links_.Connect(peer.address);
    peer.transport = peer.link->transport();
  }
  return *peer.link;
}

SendChannel& Rendezvous::ChannelTo(Peer& peer) {
  if (peer.outbound == nullptr || peer.outbound->closed()) {
    peer.outbound = OpenChannel(peer, /*for_calls=*/false);
  }
  return *peer.outbound;
}

std::shared_ptr<SendChannel> Rendezvous::OpenChannel(Peer& peer, bool for_calls) {
  return LinkTo(peer).OpenChannel({member_id_, peer.member_id, version_, for_calls ? 1U : 0U});
}

bool Rendezvous::Admit(const std::shared_ptr<ReceiveChannel>& channel) {
  const absl::Status not_a_member = Error(absl::StatusCode::kAborted, devices_.worker().ToString(),
                                          " does not know this worker as a member of the session");
  const auto found = present_.find(channel->peer_incarnation());
  if (found == present_.end() || found->second->member_id != channel->route().source_member) {
    // Only an unknown sender waits for the master, which may be down.
    if (channel->route().session_version > version_) return false;
    channel->Refuse(not_a_member, not_a_member);
    return true;
  }
  Peer& peer = *found->second;
  peer.transport = channel->transport();
  if (channel->route().for_calls != 0) return calls_.Attach(peer, channel), true;
  if (peer.inbound != nullptr) peer.inbound->Refuse(not_a_member, not_a_member);
  peer.inbound = channel;
  channel->Attach(*peer.inbox);
  return true;
}

Peer* Rendezvous::PeerOn(const Link& link) const {
  const auto found = present_.find(link.peer().incarnation);
  return found != present_.end() && found->second->link.get() == &link ? found->second : nullptr;
}

void Rendezvous::OnLinkUp(const Link& link) {
  const auto found = present_.find(link.peer().incarnation);
  if (found == present_.end()) return;
  Peer& peer = *found->second;
  peer.transport = link.transport();
  if (peer.link.get() == &link) ForEachOperation(peer, std::mem_fn(&Operation::OnLinkUp));
}

void Rendezvous::OnLinkFailed(const Link& link, const absl::Status& status) {
  Peer* peer = PeerOn(link);
  if (peer == nullptr) return;
  peer->link = nullptr;
  calls_.OnLinkFailed(*peer, status);
  NotifyLost(*peer, status);
}

bool Rendezvous::IsWaitingFor(const Link& link) const {
  const Peer* peer = PeerOn(link);
  return peer != nullptr && !peer->operations.empty();
}

void Rendezvous::NotifyLost(Peer& peer, const absl::Status& status) {
  matches_.Rematch();
  ForEachOperation(peer,
                   [&](Operation& operation) REQUIRES_ENGINE { operation.OnPeerLost(status); });
}

// Membership.

void Rendezvous::UpdateMembers(uint64_t version, const std::vector<Membership::Event>& events) {
  using enum Membership::Event::Kind;
  version_ = version;
  for (const Membership::Event& event : events) {
    Peer& peer = *PeerNamed(event.name);
    if (event.kind == kJoined) {
      OnPeerJoined(peer, *event.member);
    } else if (event.kind != kReplaced) {
      const char* how = event.kind == kDied ? " died: " : " left the session: ";
      OnPeerDeparted(peer, Error(absl::StatusCode::kUnavailable, peer.text, how, event.reason),
                     /*will_close_itself=*/event.kind == kLeft);
    }
  }
}

bool Rendezvous::HasMember(const std::string& name, uint64_t member_id) {
  const absl::StatusOr<const Endpoint*> endpoint = Resolve(name);
  return endpoint.ok() && (*endpoint)->peer->member_id == member_id;
}

Transport Rendezvous::TransportTo(const std::string& name) {
  const absl::StatusOr<const Endpoint*> endpoint = Resolve(name);
  return endpoint.ok() ? (*endpoint)->peer->transport : Transport::kAuto;
}

void Rendezvous::OnPeerJoined(Peer& peer, const v1::Member& member) {
  if (peer.present() || !peer.departure.ok()) {
    OnPeerDeparted(peer,
                   Error(absl::StatusCode::kAborted, peer.text,
                         " has restarted or joined anew, so its earlier incarnation is stale"),
                   /*will_close_itself=*/false);
    matches_.ReopenStreams(peer);
  }
  const v1::Worker& worker = member.worker();
  peer.member_id = member.id();
  peer.departure = absl::OkStatus();
  peer.address = {peer.text, worker.incarnation(), worker.address(), member.link_secret()};
  peer.devices = ParseDeviceIds(worker.devices());
  present_[worker.incarnation()] = &peer;
  ForEachOperation(peer, std::mem_fn(&Operation::OnPeerPresent));
}

void Rendezvous::OnPeerDeparted(Peer& peer, const absl::Status& status, bool will_close_itself) {
  calls_.OnDeparted(peer, status);
  if (peer.present()) present_.erase(peer.address.incarnation);
  peer.member_id = 0;
  peer.departure = status;
  peer.absent_since = Now();
  peer.ended_streams.Clear();
  ScheduleForgetting();
  peer.link = nullptr;
  if (peer.inbound != nullptr) peer.inbound->Refuse(status, status);
  // A worker that leaves first answers what it took, and those answers may still be on their way.
  if (peer.outbound != nullptr && !will_close_itself) peer.outbound->Close(status, status);
  NotifyLost(peer, status);
}

// Aborting.

absl::Status Rendezvous::StepAbortedForPeer(const absl::Status& status) const {
  const absl::Status told = Error(absl::StatusCode::kAborted, devices_.worker().ToString(),
                                  " aborted the step: ", status.message());
  return IsSecondary(status) ? AsSecondary(told) : told;
}

absl::Status Rendezvous::CheckStep(int64_t step) const {
  absl::Status status = aborted_steps_.Find(step);
  return status.ok() ? aborted_graph_steps_.Find(step) : status;
}

void Rendezvous::AbortStep(int64_t step, const absl::Status& status) {
  if (CheckStep(step).ok()) aborted_steps_.Add(step, status);
  EndStep(step, status);
}

void Rendezvous::EndStep(int64_t step, const absl::Status& status) {
  const absl::Status for_peer = StepAbortedForPeer(status);
  const auto interrupt = [&](Operation& operation) REQUIRES_ENGINE {
    if (operation.step() == step) operation.Interrupt(status, for_peer);
  };
  for (const auto& [name, peer] : peers_) ForEachOperation(*peer, interrupt);
  ForEachOperation(*anyone_.peer, interrupt);
  matches_.Drop(step, for_peer);
}

void Rendezvous::AbortGraphStep(int64_t step, const absl::Status& status) {
  if (!CheckStep(step).ok()) return;
  aborted_graph_steps_.Add(step, status);
  EndStep(step, status);
}

void Rendezvous::BeginDraining() {
  if (std::exchange(draining_, true)) return;
  matches_.StopHolding(CheckServing());
  calls_.BeginDraining();
}

absl::Status Rendezvous::CheckServing() const {
  if (!draining_) return absl::OkStatus();
  return Error(absl::StatusCode::kUnavailable, devices_.worker().ToString(), " is shutting down");
}

size_t Rendezvous::CountUnfinished() const {
  size_t count = anyone_.peer->operations.size() + calls_.CountUnfinished();
  for (const auto& [name, peer] : peers_) count += peer->operations.size();
  return count;
}

void Rendezvous::ForEachUnfinished(absl::FunctionRef<void(Operation&)> visit) const {
  for (Operation* operation : anyone_.peer->operations) visit(*operation);
  for (const auto& [name, peer] : peers_) {
    for (Operation* operation : peer->operations) visit(*operation);
  }
}

void Rendezvous::Abort(const absl::Status& status, const absl::Status& for_peers) {
  port_->Close(status);
  forget_timer_.Cancel();
  calls_.Close(status, for_peers);
  const auto interrupt = [&](Operation& operation)
                             REQUIRES_ENGINE { operation.Interrupt(status, for_peers); };
  for (const auto& [name, peer] : peers_) {
    if (peer->inbound != nullptr) peer->inbound->Refuse(status, for_peers);
    if (peer->outbound != nullptr) peer->outbound->Close(status, for_peers);
    ForEachOperation(*peer, interrupt);
  }
  ForEachOperation(*anyone_.peer, interrupt);
  matches_.Drop(std::nullopt, for_peers);
}

}  // namespace tensorferry
