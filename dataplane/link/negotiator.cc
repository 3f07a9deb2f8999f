#include "dataplane/link/negotiator.h"

#include <algorithm>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/transport/peer_timeout.h"

namespace tensorferry {
namespace {

// Spans of time are multiples of the peer timeout.
constexpr int kFaultsRemembered = 12;
constexpr int kLongestRetry = 120;
// Each fault starts the transfers under way again, so they might otherwise never end.
constexpr size_t kFaultsUntilFallback = 4;
constexpr size_t kFaultsUntilFailure = 8;

Capabilities CapabilitiesOf(const Candidate& candidate) {
  const auto& backend = candidate.entry->backend;
  return backend.ok() ? (*backend)->capabilities() : Capabilities();
}

}  // namespace

Negotiator::Negotiator(LinkCall call, const Transports& transports, v1::LinkHello ours)
    : call_(std::move(call)),
      transports_(transports),
      retry_after_(call_.peer_timeout),
      retry_timer_(link().engine(), [this]() REQUIRES_ENGINE { OnRetryDue(); }) {
  *ours_.mutable_hello() = std::move(ours);
}

void Negotiator::Start(const v1::LinkHello& theirs) {
  link().NoteHeardFromPeer();
  if (absl::Status status = CheckSameProtocol(ours_.hello(), theirs); !status.ok())
    return link().Fail(status);
  peer_budget_ = theirs.receive_budget();
  std::vector<Candidate> candidates = RankBackends(transports_, ours_.hello(), theirs);
  may_reconnect_ = std::ranges::any_of(candidates, [](const Candidate& candidate) {
    return CapabilitiesOf(candidate).reconnects &&
           (candidate.ruled_out.empty() || candidate.may_pass);
  });
  Probe(theirs, std::move(candidates));
}

void Negotiator::Probe(const v1::LinkHello& theirs, std::vector<Candidate> candidates) {
  state_ = State::kProbing;
  handshake_ = std::make_shared<Handshake>(call_, static_cast<Delegate&>(*this), ours_.hello(),
                                           theirs, std::move(candidates), ours_.round() > 0);
  handshake_->Start();
}

void Negotiator::EndHandshake() {
  if (handshake_ == nullptr) return;
  handshake_->Abandon();
  link().engine().Retire(std::move(handshake_));
}

void Negotiator::Abandon() {
  retry_timer_.Cancel();
  EndHandshake();
}

void Negotiator::Signal(void (v1::LinkSignal::*set)(bool)) const {
  v1::LinkSignal signal;
  (signal.*set)(true);
  call_.stream->Write(std::move(signal));
}

void Negotiator::OnSignal(const v1::LinkSignal& signal) {
  if (signal.has_ping()) return Signal(&v1::LinkSignal::set_pong);
  if (signal.has_pong()) return link().NotePeerAlive();
  link().NoteHeardFromPeer();
  if (signal.has_renewal()) return OnRenewal(signal.renewal());
  // There is none from our renewal until the peer's, when its signals are of the round before.
  if (handshake_ != nullptr) handshake_->OnSignal(signal);
}

void Negotiator::BeginRound() {
  EndHandshake();
  retry_timer_.Cancel();
  if (recent_faults_.size() >= kFaultsUntilFailure) return link().FailAsLost(fault_);
  state_ = State::kAwaitingHello;
  is_repair_ = !fault_.empty();
  if (!is_repair_) retry_after_ = std::min(2 * retry_after_, kLongestRetry * call_.peer_timeout);
  ours_.set_round(ours_.round() + 1);
  ours_.set_fault(fault_);
  ours_.set_gives_up(is_repair_ && recent_faults_.size() >= kFaultsUntilFallback);
  transports_.Refresh(*ours_.mutable_hello());
  v1::LinkSignal signal;
  *signal.mutable_renewal() = ours_;
  call_.stream->Write(std::move(signal));
}

void Negotiator::OnRenewal(const v1::Renewal& theirs) {
  const bool is_new = theirs.round() == ours_.round() + 1;
  const bool is_answer = theirs.round() == ours_.round() && state_ == State::kAwaitingHello;
  if (!link().is_up() || !may_reconnect_ || !(is_new || is_answer))
    return link().FailAsLost(theirs.fault().empty() ? "it broke off" : Printable(theirs.fault()));
  if (!theirs.fault().empty()) {
    link().Disconnect();
    NoteFault(Printable(theirs.fault()));
  }
  if (is_new) BeginRound();
  if (link().failed()) return;
  is_repair_ = !ours_.fault().empty() || !theirs.fault().empty();

  std::vector<Candidate> candidates = RankBackends(transports_, ours_.hello(), theirs.hello());
  for (Candidate& candidate : candidates) {
    const Capabilities capabilities = CapabilitiesOf(candidate);
    if (!candidate.ruled_out.empty()) continue;
    if (capabilities.same_host) {
      candidate.ruled_out = "it failed when the link was set up";
    } else if (!capabilities.reconnects && !is_repair_) {
      candidate.ruled_out = "it is no better";
    } else if (capabilities.reconnects && (ours_.gives_up() || theirs.gives_up())) {
      candidate.ruled_out = "it has failed too often";
      candidate.may_pass = true;
    }
  }
  Probe(theirs.hello(), std::move(candidates));
}

void Negotiator::NoteFault(std::string fault) {
  if (!fault_.empty()) return;
  fault_ = std::move(fault);
  const Instant forgotten = Now() - kFaultsRemembered * call_.peer_timeout;
  std::erase_if(recent_faults_, [&](Instant time) { return time < forgotten; });
  if (recent_faults_.empty()) retry_after_ = call_.peer_timeout;
  recent_faults_.push_back(Now());
}

void Negotiator::OnDisconnected(const absl::Status& cause) {
  NoteFault(absl::StrCat("on ", ours_.hello().name(), ", ", Printable(Std(cause.message()))));
  // A peer that has found a better connection closes the old one, maybe before we have the new.
  if (state_ == State::kSettled) BeginRound();
}

void Negotiator::OnOutcomeVoid(const absl::Status& cause) {
  // In the first round, the peer's end of the link is not up yet.
  ours_.round() == 0 ? link().FailAsLost(Std(cause.message())) : link().OnConnectionFailed(cause);
}

void Negotiator::OnHandshakeOver(absl::StatusOr<Handshake::Outcome> outcome) {
  state_ = State::kSettled;
  if (!outcome.ok()) {
    if (ours_.round() == 0) return link().Fail(outcome.status());
    if (is_repair_)
      return link().FailAsLost(absl::StrCat(fault_, "; ", outcome.status().message()));
    if (!fault_.empty()) return BeginRound();
  } else if (ours_.round() == 0) {
    may_reconnect_ &= !outcome->backend->capabilities().same_host;
    link().Up(outcome->connection, outcome->path, peer_budget_,
              may_reconnect_ ? static_cast<Reconnector*>(this) : nullptr);
  } else {
    if (is_repair_) {
      const std::string remark = absl::StrCat("an earlier connection failed: ", fault_);
      Log(LogLevel::kWarning, "the link to ", link().peer().name, " goes on over ",
          Absl(NameOf(outcome->path.transport)), "; ", remark);
      AppendRemark(outcome->path.fallback_reason, remark);
    }
    fault_.clear();
    link().Reconnect(outcome->connection, outcome->path, static_cast<uint16_t>(ours_.round()));
  }
  if (outcome.ok()) fell_back_ = outcome->fell_back;
  if (!may_reconnect_) return;
  retry_timer_.Set(Now() + retry_after_);
}

// A connection can turn out to be degraded at any time, as when a transfer reaches another GPU.
void Negotiator::OnRetryDue() {
  const bool wants_better = fell_back_ || link().degraded();
  if (!wants_better || !link().is_connected() || !link().idle())
    return retry_timer_.Set(Now() + call_.peer_timeout / (wants_better ? kTicksPerTimeout : 1));
  BeginRound();
}

}  // namespace tensorferry
