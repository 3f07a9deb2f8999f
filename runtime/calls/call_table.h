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

// Answers some kinds of call in one session.
class CallService {
 public:
  virtual ~CallService() = default;
  // Whether it is of this service's kinds.
  virtual bool Serve(ServedCall& call) = 0;
  // Its calls have failed. Unless it has `departed`, only the link to it is lost.
  virtual void OnCallerLost(uint64_t member_id, bool departed) = 0;
  virtual void OnDraining() {}
  // The session is over. The service may be destroyed without the lock afterwards.
  virtual void OnClosed(const absl::Status& status) = 0;
  // What a draining worker waits for, besides calls.
  virtual size_t CountUnfinished() const = 0;
};

// The calls to and from one peer in one session. Used under the engine's lock.
class PeerCallTable : public Inbox {
 public:
  PeerCallTable(CallTable& calls, Peer& peer) : session_calls_(calls), peer_(peer) {}

  Peer& peer() const { return peer_; }
  uint64_t member_id() const { return peer_.member_id; }
  // The peer must be present.
  const std::shared_ptr<SendChannel>& channel();
  // Returns the call's id.
  int64_t Add(PeerCall& call);
  void RemoveOutgoing(int64_t id) { outgoing_.erase(id); }
  void RemoveServed(int64_t id) { served_.erase(id); }

 private:
  friend class CallTable;

  void OnArrival(std::unique_ptr<Arrival> arrival) override;
  void OnLanded(Arrival& arrival) override;
  void OnWithdrawn(Arrival& arrival, const absl::Status& status) override;
  void OnLandingFailed(Arrival& arrival, const absl::Status& status) override;
  void OnSenderBlocked() override {}  // Nothing here keeps credit for long.
  void OnSenderClosed(const absl::Status& status) override;

  void OnRequest(std::unique_ptr<Arrival> arrival);
  PayloadReceiver& ReceiverOf(const Arrival& arrival);
  void FailServed(const absl::Status& status);
  void Close(const absl::Status& status, const absl::Status& for_peer);

  CallTable& session_calls_;
  Peer& peer_;
  std::shared_ptr<SendChannel> outbound_;
  std::shared_ptr<ReceiveChannel> inbound_;
  int64_t last_id_ = 0;
  std::map<int64_t, PeerCall*> outgoing_;
  std::map<int64_t, ServedCall*> served_;
};

// One session's calls. Used under the engine's lock.
class CallTable {
 public:
  CallTable(ProgressEngine& engine, Rendezvous& rendezvous)
      : engine_(engine), rendezvous_(rendezvous) {}

  // It must stay until Close.
  void AddService(CallService& service) { services_.push_back(&service); }
  PeerCallTable& TableFor(Peer& peer);

  void Attach(Peer& peer, const std::shared_ptr<ReceiveChannel>& channel);
  void OnLinkFailed(Peer& peer, const absl::Status& status);
  // Before the peer is marked as gone.
  void OnDeparted(Peer& peer, const absl::Status& status);
  void BeginDraining();
  void Close(const absl::Status& status, const absl::Status& for_peers);
  size_t CountUnfinished() const;

 private:
  friend class PeerCallTable;

  ProgressEngine& engine_;
  Rendezvous& rendezvous_;
  std::vector<CallService*> services_;
  std::map<Peer*, PeerCallTable> by_peer_;
};

}  // namespace tensorferry
