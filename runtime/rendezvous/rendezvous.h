#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "dataplane/link/link_manager.h"
#include "devices/device_manager.h"
#include "proto/control.pb.h"
#include "runtime/calls/call_table.h"
#include "runtime/rendezvous/aborted_steps.h"
#include "runtime/rendezvous/match_table.h"
#include "runtime/rendezvous/peer.h"
#include "runtime/rendezvous/send_operation.h"
#include "runtime/session/membership.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

inline absl::Status ShuttingDown() { return absl::CancelledError("this worker is shutting down"); }

// One worker's sends and receives in one session. It looks the local end up in the session's
// devices, and the remote end in its membership. Used under the engine's lock.
class Rendezvous {
 public:
  Rendezvous(ProgressEngine& engine, LinkManager& links, std::string session, uint64_t member_id,
             const DeviceManager& devices);

  // An error means that the operation has not begun.
  absl::Status Send(SendOperation& send, const std::string& to, absl::Duration timeout);
  absl::Status Receive(ReceiveOperation& receive, const RecvOptions& options,
                       absl::Duration timeout);
  // Puts back what a finished receive has taken, unless its step has been aborted.
  void PutBack(ReceiveOperation& receive, ByteBuffer bytes);
  // For an operation that needs only its peer.
  absl::Status Begin(Operation& operation, const std::string& peer, absl::Duration timeout);
  // Likewise, even while draining.
  absl::Status Continue(Operation& operation, const std::string& peer, absl::Duration timeout);
  const std::shared_ptr<SessionPort>& port() const { return port_; }

  void AbortStep(int64_t step, const absl::Status& status);
  // Likewise for a graph's step. Those lie far apart, so only the latest are remembered.
  void AbortGraphStep(int64_t step, const absl::Status& status);
  // Ends every operation and channel. Call it last.
  void Abort(const absl::Status& status, const absl::Status& for_peers);
  // From now on only what is under way goes on: posted receives, and messages that are held.
  void BeginDraining();
  bool draining() const { return draining_; }
  // What a peer that asks for something new is told.
  absl::Status CheckServing() const;
  size_t CountUnfinished() const;
  // `visit` must not end any.
  void ForEachUnfinished(absl::FunctionRef<void(Operation&)> visit) const;

  void UpdateMembers(uint64_t version, const std::vector<Membership::Event>& events);
  const DeviceManager& devices() const { return devices_; }
  uint64_t version() const { return version_; }
  bool HasMember(const std::string& name, uint64_t member_id);
  // Attaches or refuses the channel, unless its sender knows a newer membership. Returns which.
  bool Admit(const std::shared_ptr<ReceiveChannel>& channel);

  void OnLinkUp(const Link& link);
  void OnLinkFailed(const Link& link, const absl::Status& status);
  bool IsWaitingFor(const Link& link) const;

  // For operations. The peer must be present.
  Link& LinkTo(Peer& peer);
  SendChannel& ChannelTo(Peer& peer);
  std::shared_ptr<SendChannel> OpenChannel(Peer& peer, bool for_calls);
  bool allows_staging() const { return links_.settings().allow_staging; }
  ProgressEngine& engine() { return engine_; }
  CallTable& calls() { return calls_; }
  MatchTable& matches() { return matches_; }

 private:
  class PeerInbox;

  absl::StatusOr<const Endpoint*> Resolve(const std::string& text);
  std::shared_ptr<Peer> PeerNamed(const WorkerName& name);
  Peer* PeerOn(const Link& link) const;
  static void Dispatch(Operation& operation);
  void OnPeerJoined(Peer& peer, const v1::Member& member);
  void OnPeerDeparted(Peer& peer, const absl::Status& status, bool will_close_itself);
  void NotifyLost(Peer& peer, const absl::Status& status);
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
  absl::flat_hash_map<std::string, Endpoint> parsed_names_;  // Saves parsing each time.
  const Endpoint anyone_;
  AbortedSteps aborted_steps_;
  std::deque<int64_t> aborted_graph_steps_;
  MatchTable matches_;
  CallTable calls_;
  const std::shared_ptr<SessionPort> port_;
};

}  // namespace tensorferry
