#pragma once

#include <memory>
#include <vector>

#include "base/duplex.h"
#include "dataplane/link/link.h"
#include "dataplane/transport/path_choice.h"
#include "dataplane/transport/transports.h"
#include "proto/link.pb.h"

namespace tensorferry {

// The control-plane connection that sets a link up, and whose end means that the peer is gone.
using Lifeline = Duplex<v1::LinkSignal>;

// Probes the transports in turn, in step with the peer, and brings the link up on the first that
// carries a packet both ways. Used under the engine's lock.
//
// For each: exchange addresses over the lifeline; send a probe over the connection; confirm the
// peer's probe over the connection. An end that fails says so over the lifeline, and both move on.
class Handshake : public Connection::Listener, public std::enable_shared_from_this<Handshake> {
 public:
  Handshake(const Transports& transports, std::shared_ptr<Link> link,
            std::shared_ptr<Lifeline> lifeline, Nanos peer_timeout);

  void Start(const v1::LinkHello& ours, const v1::LinkHello& theirs);
  void OnSignal(const v1::LinkSignal& signal);
  // Stops probing. A link that is up is not affected.
  void Abandon();

  void OnPacket(Bytes packet) override;
  void OnChunk(const ChunkHeader&, Bytes) override {}
  void OnSendDone() override;
  void OnConnectionFailed(const absl::Status& status) override;

 private:
  struct Probe : OpenedConnection {
    bool connected = false;
    int sent = 0;
    int received = 0;
  };

  void ProbeNext();
  void OnOffer(const v1::LaneOffer& offer);
  void Advance();
  void GiveUp(std::string_view reason);
  void RuleOut(std::string reason);
  void Succeed();
  std::string DescribeRuledOut() const;
  v1::Transport current() const;

  const Transports& transports_;
  const std::shared_ptr<Link> link_;
  const std::shared_ptr<Lifeline> lifeline_;
  const Nanos peer_timeout_;

  v1::LinkHello ours_;
  v1::LinkHello theirs_;
  std::vector<Candidate> candidates_;
  size_t index_ = 0;
  bool probe_failed_ = false;
  Probe probe_;  // Without a connection once the handshake is over.
  ProgressEngine::Timer timer_;
};

}  // namespace tensorferry
