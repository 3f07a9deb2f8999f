#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "runtime/calls/served_call.h"
#include "runtime/rendezvous/peer.h"

namespace tensorferry {

class CallTable;
class PeerCall;
class Rendezvous;

// Handles some kinds of request in one session, under the engine lock. A WorkerSession owns it.
class CallService {
 public:
  virtual ~CallService() = default;
  // Returns false if the request is of a kind that this service does not handle.
  virtual bool Serve(ServedCall& /*call*/) REQUIRES_ENGINE { return false; }
  // That member's calls have failed. Unless it has `departed`, only the link to it is lost.
  virtual void OnCallerLost(uint64_t /*member_id*/, bool /*departed*/) REQUIRES_ENGINE {}
  virtual void OnDraining() REQUIRES_ENGINE {}
  // The session is over. The service may be destroyed without the lock afterwards.
  virtual void OnClosed(const absl::Status& status) REQUIRES_ENGINE = 0;
  // How much work, besides calls, a draining worker must wait for.
  virtual size_t CountUnfinished() const REQUIRES_ENGINE { return 0; }
};

// The calls to and from one peer, and the two channels that carry them. CallTable owns it.
class PeerCallTable : public Inbox {
 public:
  PeerCallTable(CallTable& calls, Peer& peer) : session_calls_(calls), peer_(peer) {}

  Peer& peer() const { return peer_; }
  // The peer must be present.
  const std::shared_ptr<SendChannel>& channel() REQUIRES_ENGINE;
  // Returns the call's id.
  int64_t Add(PeerCall& call) REQUIRES_ENGINE;
  void RemoveOutgoing(int64_t id) REQUIRES_ENGINE { outgoing_.erase(id); }
  void RemoveServed(int64_t id) REQUIRES_ENGINE { served_.erase(id); }

 private:
  friend class CallTable;

  void OnArrival(std::unique_ptr<IncomingMessage> arrival) override REQUIRES_ENGINE;
  void OnReceived(IncomingMessage& arrival) override REQUIRES_ENGINE;
  void OnWithdrawn(IncomingMessage& arrival, const absl::Status& status) override REQUIRES_ENGINE;
  void OnReceiveFailed(IncomingMessage& arrival, const absl::Status& status) override
      REQUIRES_ENGINE;
  void OnSenderBlocked() override {}  // No call holds credit for long.
  void OnSenderClosed(const absl::Status& status) override REQUIRES_ENGINE;

  void OnRequest(std::unique_ptr<IncomingMessage> arrival) REQUIRES_ENGINE;
  PayloadReceiver& ReceiverOf(const IncomingMessage& arrival) REQUIRES_ENGINE;
  void FailServed(const absl::Status& status) REQUIRES_ENGINE;
  void Close(const absl::Status& status, const absl::Status& for_peer) REQUIRES_ENGINE;

  CallTable& session_calls_;
  Peer& peer_;
  std::shared_ptr<SendChannel> outbound_;
  std::shared_ptr<ReceiveChannel> inbound_;
  int64_t last_id_ = 0;
  std::map<int64_t, PeerCall*> outgoing_;
  std::map<int64_t, ServedCall*> served_;
};

// One session's calls and services. Its Rendezvous owns it and uses it under the engine lock.
class CallTable {
 public:
  explicit CallTable(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  // The service must stay alive until Close.
  void AddService(CallService& service) REQUIRES_ENGINE { services_.push_back(&service); }
  PeerCallTable& TableFor(Peer& peer) REQUIRES_ENGINE;

  void Attach(Peer& peer, const std::shared_ptr<ReceiveChannel>& channel) REQUIRES_ENGINE;
  void OnLinkFailed(Peer& peer, const absl::Status& status) REQUIRES_ENGINE;
  // Call it before the peer is marked as gone.
  void OnDeparted(Peer& peer, const absl::Status& status) REQUIRES_ENGINE;
  // For a peer that has departed and has no calls.
  void Forget(Peer& peer) REQUIRES_ENGINE { by_peer_.erase(&peer); }
  void BeginDraining() REQUIRES_ENGINE;
  void Close(const absl::Status& status, const absl::Status& for_peers) REQUIRES_ENGINE;
  size_t CountUnfinished() const REQUIRES_ENGINE;

 private:
  friend class PeerCallTable;

  Rendezvous& rendezvous_;
  std::vector<CallService*> services_;
  std::map<Peer*, PeerCallTable> by_peer_;
};

}  // namespace tensorferry
