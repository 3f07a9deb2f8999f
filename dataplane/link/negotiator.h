#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "dataplane/link/handshake.h"
#include "dataplane/transport/transports.h"

namespace tensorferry {

// Agrees with the peer, over the control stream, on each of a link's connections: the first, a new
// one after a fault, and a better one when the link is idle. Each takes a round, which is an
// exchange of hellos and a Handshake. The LinkManager owns it. Used under the engine lock.
class Negotiator : private Handshake::Delegate, private Reconnector {
 public:
  Negotiator(LinkCall call, const Transports& transports, v1::LinkHello ours);

  void Start(const v1::LinkHello& theirs) REQUIRES_ENGINE;
  void OnSignal(const v1::LinkSignal& signal) REQUIRES_ENGINE;
  // Call it before dropping it, once the link has failed or if it is not up.
  void Abandon() REQUIRES_ENGINE;

 private:
  enum class State { kSettled, kAwaitingHello, kProbing };

  void BeginRound() REQUIRES_ENGINE;
  void OnRenewal(const v1::Renewal& theirs) REQUIRES_ENGINE;
  void Probe(const v1::LinkHello& theirs, std::vector<Candidate> candidates) REQUIRES_ENGINE;
  void EndHandshake() REQUIRES_ENGINE;
  void NoteFault(std::string fault);
  void OnRetryDue() REQUIRES_ENGINE;
  void Signal(void (v1::LinkSignal::*set)(bool)) const;

  void OnHandshakeOver(absl::StatusOr<Handshake::Outcome> outcome) override REQUIRES_ENGINE;
  void OnOutcomeVoid(const absl::Status& cause) override REQUIRES_ENGINE;
  void OnDisconnected(const absl::Status& cause) override REQUIRES_ENGINE;
  void AskIfAlive() override REQUIRES_ENGINE { Signal(&v1::LinkSignal::set_ping); }

  Link& link() const { return *call_.link; }

  const LinkCall call_;
  const Transports& transports_;
  v1::Renewal ours_;  // Of the latest round. Round 0 sends only the hello.
  State state_ = State::kProbing;
  std::shared_ptr<Handshake> handshake_;
  uint64_t peer_budget_ = 0;
  bool may_reconnect_ = false;
  bool is_repair_ = false;  // The latest round began without a connection.
  std::string fault_;       // Why the link has no connection.
  std::deque<Instant> recent_faults_;
  bool fell_back_ = false;
  Nanos retry_after_;
  ProgressEngine::Timer retry_timer_;
};

}  // namespace tensorferry
