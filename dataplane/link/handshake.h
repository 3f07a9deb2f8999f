#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/duplex.h"
#include "dataplane/link/link.h"
#include "dataplane/link/probe_queue.h"
#include "dataplane/transport/path_choice.h"
#include "proto/link.pb.h"

namespace tensorferry {

// The gRPC stream that sets a link up, and whose end means that the peer is gone.
using ControlStream = Duplex<v1::LinkSignal>;

// What all the handshakes of one link work with.
struct LinkCall {
  std::shared_ptr<Link> link;
  std::shared_ptr<ControlStream> stream;
  LinkRole role;
  Nanos peer_timeout;
  ProbeQueue& queue;
};

// Probes the back ends in turn, in step with the peer, until one carries a packet both ways. A
// Negotiator owns it. Used under the engine lock.
//
// For each back end, the two exchange addresses over the control stream, send a probe over the new
// connection, and confirm the other's probe. An end that fails says so on the stream, and both move
// on.
class Handshake : public Connection::Listener, public std::enable_shared_from_this<Handshake> {
 public:
  struct Outcome {
    std::shared_ptr<Connection> connection;
    Path path;
    const TransportBackend* backend;
    bool fell_back;  // A faster back end may work later.
  };

  class Delegate {
   public:
    virtual ~Delegate() = default;
    // Called once. The connection's next packet may be data, so give it a new listener.
    virtual void OnHandshakeOver(absl::StatusOr<Outcome> outcome) REQUIRES_ENGINE = 0;
    // That connection failed as it was handed over, or the peer never took it.
    virtual void OnOutcomeVoid(const absl::Status& cause) REQUIRES_ENGINE = 0;
  };

  Handshake(LinkCall call, Delegate& delegate, v1::LinkHello ours, v1::LinkHello theirs,
            std::vector<Candidate> candidates, bool is_retry);

  void Start() REQUIRES_ENGINE { ProbeNext(); }
  void OnSignal(const v1::LinkSignal& signal) REQUIRES_ENGINE;
  // Stops probing and calling the delegate. A connection that was handed over is not affected.
  void Abandon() REQUIRES_ENGINE;

  void OnPacket(Bytes packet) override REQUIRES_ENGINE;
  void OnChunk(const ChunkHeader&, Bytes) override REQUIRES_ENGINE {}
  void OnSendDone() override REQUIRES_ENGINE;
  void OnConnectionFailed(const absl::Status& status) override REQUIRES_ENGINE;

 private:
  struct Probe : OpenedConnection {
    bool has_peer = false;
    ProbeQueue::Ticket ticket = {};
    bool connected = false;
    int sent = 0;
    int received = 0;
    int silent_ticks = 0;
  };

  void ProbeNext() REQUIRES_ENGINE;
  void OnPeerReady(const v1::ProbeStart& start) REQUIRES_ENGINE;
  void Connect(const std::string& address) REQUIRES_ENGINE;
  void Advance() REQUIRES_ENGINE;
  void OnTick() REQUIRES_ENGINE;
  void EndProbe() REQUIRES_ENGINE;
  void GiveUp(std::string_view reason) REQUIRES_ENGINE;
  // Whether a signal is about the probe that is under way, or was the last.
  template <typename Signal>
  bool IsCurrent(const Signal& signal) const {
    return signal.backend() == current().name && signal.is_retry() == is_retry_;
  }
  void RuleOut(std::string reason) REQUIRES_ENGINE;
  void Succeed() REQUIRES_ENGINE;
  std::string DescribeRuledOut() const;
  const Transports::Entry& current() const { return *candidates_[index_].entry; }
  Nanos tick() const;

  const LinkCall call_;
  Delegate* delegate_;  // Null once abandoned.
  const v1::LinkHello ours_;
  const v1::LinkHello theirs_;
  std::vector<Candidate> candidates_;
  bool is_retry_;
  size_t index_ = 0;
  bool probe_failed_ = false;
  Probe probe_;  // Without a connection once the handshake is over.
  ProgressEngine::Timer timer_;
};

}  // namespace tensorferry
