#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "dataplane/link/link_manager.h"
#include "devices/device_manager.h"
#include "proto/control.pb.h"
#include "runtime/broadcast/relay_table.h"
#include "runtime/calls/call_table.h"
#include "runtime/rendezvous/aborted_steps.h"
#include "runtime/rendezvous/match_table.h"
#include "runtime/rendezvous/peer.h"
#include "runtime/rendezvous/send_operation.h"
#include "runtime/session/membership.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

inline absl::Status ShuttingDown() { return absl::CancelledError("this worker is shutting down"); }

// Starts and tracks one worker's sends, receives and calls in one session, and follows the
// session's membership to route them. RendezvousManager owns it and uses it under the engine lock.
class Rendezvous {
 public:
  Rendezvous(ProgressEngine& engine, LinkManager& links, std::string session, uint64_t member_id,
             const DeviceManager& devices);

  // Each of these four begins an operation. After an error it has not begun.
  absl::Status Send(SendOperation& send, const std::string& to, absl::Duration timeout)
      REQUIRES_ENGINE;
  absl::Status Receive(ReceiveOperation& receive, const RecvOptions& options,
                       absl::Duration timeout) REQUIRES_ENGINE;
  absl::Status Begin(Operation& operation, const std::string& peer, absl::Duration timeout)
      REQUIRES_ENGINE;
  // Unlike Begin, this works while draining. It is for follow-ups to work that is under way.
  absl::Status Continue(Operation& operation, const std::string& peer, absl::Duration timeout)
      REQUIRES_ENGINE;
  // Requeues what a finished receive took, unless its step has been aborted.
  absl::Status PutBack(ReceiveOperation& receive, ByteBuffer bytes) REQUIRES_ENGINE;
  const std::shared_ptr<SessionPort>& port() const { return port_; }

  void AbortStep(int64_t step, const absl::Status& status) REQUIRES_ENGINE;
  void AbortGraphStep(int64_t step, const absl::Status& status) REQUIRES_ENGINE;
  // Fails if the step has been aborted.
  absl::Status CheckStep(int64_t step) const REQUIRES_ENGINE;
  // Ends every operation and channel. Nothing else may be called afterwards.
  void Abort(const absl::Status& status, const absl::Status& for_peers) REQUIRES_ENGINE;
  // Refuses new work. Posted receives and messages that have arrived can still complete.
  void BeginDraining() REQUIRES_ENGINE;
  bool draining() const REQUIRES_ENGINE { return draining_; }
  // While draining, returns the error for a peer that asks for new work.
  absl::Status CheckServing() const REQUIRES_ENGINE;
  size_t CountUnfinished() const REQUIRES_ENGINE;
  // `visit` must not end any operation.
  void ForEachUnfinished(absl::FunctionRef<void(Operation&)> visit) const REQUIRES_ENGINE;

  void UpdateMembers(uint64_t version, const std::vector<Membership::Event>& events)
      REQUIRES_ENGINE;
  const DeviceManager& devices() const { return devices_; }
  uint64_t version() const REQUIRES_ENGINE { return version_; }
  bool HasMember(const std::string& name, uint64_t member_id) REQUIRES_ENGINE;
  // Of the latest link to that member; kAuto if there has been none.
  Transport TransportTo(const std::string& name) REQUIRES_ENGINE;
  // Attaches or refuses the channel. False if it must wait for word of its sender's joining.
  bool Admit(const std::shared_ptr<ReceiveChannel>& channel) REQUIRES_ENGINE;

  void OnLinkUp(const Link& link) REQUIRES_ENGINE;
  void OnLinkFailed(const Link& link, const absl::Status& status) REQUIRES_ENGINE;
  bool IsWaitingFor(const Link& link) const REQUIRES_ENGINE;

  // For operations. The peer must be present.
  Link& LinkTo(Peer& peer) REQUIRES_ENGINE;
  SendChannel& ChannelTo(Peer& peer) REQUIRES_ENGINE;
  std::shared_ptr<SendChannel> OpenChannel(Peer& peer, bool for_calls) REQUIRES_ENGINE;
  bool allows_staging() const REQUIRES_ENGINE { return links_.settings().allow_staging; }
  ProgressEngine& engine() { return engine_; }
  CallTable& calls() { return calls_; }
  MatchTable& matches() { return matches_; }
  RelayTable& relays() { return relays_; }

 private:
  class PeerInbox;

  absl::StatusOr<const Endpoint*> Resolve(const std::string& text) REQUIRES_ENGINE;
  std::shared_ptr<Peer> PeerNamed(const WorkerName& name) REQUIRES_ENGINE;
  void ForgetOldPeers() REQUIRES_ENGINE;
  void ScheduleForgetting() REQUIRES_ENGINE;
  void EndStep(int64_t step, const absl::Status& status) REQUIRES_ENGINE;
  Peer* PeerOn(const Link& link) const REQUIRES_ENGINE;
  static void Dispatch(Operation& operation) REQUIRES_ENGINE;
  void OnPeerJoined(Peer& peer, const v1::Member& member) REQUIRES_ENGINE;
  void OnPeerDeparted(Peer& peer, const absl::Status& status, bool will_close_itself)
      REQUIRES_ENGINE;
  void NotifyLost(Peer& peer, const absl::Status& status) REQUIRES_ENGINE;
  absl::Status StepAbortedForPeer(const absl::Status& status) const;

  ProgressEngine& engine_;
  LinkManager& links_;
  const std::string session_;
  const uint64_t member_id_;
  const DeviceManager& devices_;

  bool draining_ = false;
  uint64_t version_ = 0;
  std::map<WorkerName, std::shared_ptr<Peer>> peers_;
  absl::flat_hash_map<uint64_t, Peer*> present_;             // By incarnation.
  absl::flat_hash_map<std::string, Endpoint> parsed_names_;  // Resolve's cache.
  const Endpoint anyone_;
  AbortedSteps aborted_steps_;
  AbortedSteps aborted_graph_steps_;  // Apart, so that their random numbers displace no others.
  MatchTable matches_;
  CallTable calls_;
  RelayTable relays_;
  size_t absent_peers_kept_ = kDepartedPeersKept;  // At least, by the last ForgetOldPeers.
  ProgressEngine::Timer forget_timer_;
  const std::shared_ptr<SessionPort> port_;
};

}  // namespace tensorferry
