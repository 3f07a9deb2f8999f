#pragma once

#include <memory>
#include <vector>

#include "base/duplex.h"
#include "dataplane/link/link.h"
#include "dataplane/transport/path_choice.h"
#include "dataplane/transport/transports.h"
#include "proto/link.pb.h"

namespace tensorferry {

// The gRPC stream that sets a link up, and whose end means that the peer is gone.
using ControlStream = Duplex<v1::LinkSignal>;

// Probes the back ends in turn, in step with the peer, and brings the link up on the first that
// carries a packet both ways. The LinkManager owns it. Used under the engine lock.
//
// For each back end, the two exchange addresses over the control stream, send a probe over the new
// connection, and confirm the other's probe. An end that fails says so on the stream, and both move
// on.
class Handshake : public Connection::Listener, public std::enable_shared_from_this<Handshake> {
 public:
  Handshake(const Transports& transports, std::shared_ptr<Link> link,
            std::shared_ptr<ControlStream> stream, LinkRole role, Nanos peer_timeout);

  void Start(const v1::LinkHello& ours, const v1::LinkHello& theirs) REQUIRES_ENGINE;
  void OnSignal(const v1::LinkSignal& signal) REQUIRES_ENGINE;
  // Stops probing. A link that is up is not affected.
  void Abandon() REQUIRES_ENGINE;

  void OnPacket(Bytes packet) override REQUIRES_ENGINE;
  void OnChunk(const ChunkHeader&, Bytes) override REQUIRES_ENGINE {}
  void OnSendDone() override REQUIRES_ENGINE;
  void OnConnectionFailed(const absl::Status& status) override REQUIRES_ENGINE;

 private:
  struct Probe : OpenedConnection {
    bool connected = false;
    int sent = 0;
    int received = 0;
  };

  void ProbeNext() REQUIRES_ENGINE;
  void OnPeerReady(const v1::ProbeStart& start) REQUIRES_ENGINE;
  void Advance() REQUIRES_ENGINE;
  void GiveUp(std::string_view reason) REQUIRES_ENGINE;
  void RuleOut(std::string reason) REQUIRES_ENGINE;
  void Succeed() REQUIRES_ENGINE;
  std::string DescribeRuledOut() const;
  const Transports::Entry& current() const { return *candidates_[index_].entry; }

  const Transports& transports_;
  const std::shared_ptr<Link> link_;
  const std::shared_ptr<ControlStream> stream_;
  const LinkRole role_;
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
