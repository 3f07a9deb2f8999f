#pragma once

#include <string_view>

#include "dataplane/engine/progress_engine.h"

namespace tensorferry {

// Decides when a link's peer is frozen or its connection dead, since no transport tells in time. It
// pings a silent peer that owes an answer, and bounds the wait of a cancelled transfer for its
// memory. The Link owns it. Used under the engine lock.
class LivenessMonitor {
 public:
  class Delegate {
   public:
    virtual ~Delegate() = default;
    virtual bool ExpectsAnswer() const REQUIRES_ENGINE = 0;
    virtual bool HasOpenGrants() const = 0;
    // As Connection::HeardWithin.
    virtual bool HeardWithin(Nanos span) const REQUIRES_ENGINE = 0;
    virtual void Ping() REQUIRES_ENGINE = 0;
    // Asks for a call of NotePeerAlive, by another way than the connection.
    virtual void AskIfAlive() REQUIRES_ENGINE = 0;
    // As Connection::CheckProgress.
    virtual absl::Status CheckProgress(int calls) REQUIRES_ENGINE = 0;
    // The link replaces its connection if it can, and otherwise fails.
    virtual void OnConnectionFailed(const absl::Status& status) REQUIRES_ENGINE = 0;
    // Nothing has come since the last check, and nothing is expected.
    virtual void OnIdle() REQUIRES_ENGINE = 0;
    virtual void FailAsLost(std::string_view cause) REQUIRES_ENGINE = 0;
  };

  LivenessMonitor(ProgressEngine& engine, Delegate& link, Nanos peer_timeout) REQUIRES_ENGINE;

  void NoteHeard() { heard_ = true; }
  void NotePeerAlive() { alive_at_ = silent_ticks_; }
  void NotePong() { ponged_ = true; }
  // A read of the peer's, or of ours, has ended.
  void NoteBulkProgress() REQUIRES_ENGINE;
  // Between these, a caller wants back memory that the connection or the peer is using. The
  // connection is given up if nothing moves for a while.
  void BeginReclaim() REQUIRES_ENGINE;
  void EndReclaim() REQUIRES_ENGINE;
  void Stop() REQUIRES_ENGINE;

 private:
  void Check() REQUIRES_ENGINE;
  void ExtendReclaim() REQUIRES_ENGINE;
  void OnReclaimOverdue() REQUIRES_ENGINE;

  Delegate& link_;
  const Nanos peer_timeout_;
  bool heard_ = false;
  int silent_ticks_ = 0;
  int alive_at_ = 0;  // The silent tick at which the peer answered by another way, or 0.
  ProgressEngine::Timer check_timer_;

  int reclaims_ = 0;
  int extensions_ = 0;
  bool ponged_ = false;
  ProgressEngine::Timer reclaim_timer_;
};

}  // namespace tensorferry
