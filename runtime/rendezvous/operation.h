#pragma once

#include <memory>
#include <string>

#include "runtime/rendezvous/completion.h"
#include "runtime/rendezvous/peer.h"

namespace tensorferry {

class Rendezvous;

// A send, receive or call with one peer of a session, under a deadline. The caller sets it up
// without a lock; from Begin on it runs under the engine lock and keeps itself alive until done.
class Operation : public Completion, public std::enable_shared_from_this<Operation> {
 public:
  explicit Operation(std::shared_ptr<ProgressEngine> engine);

  void Begin(Rendezvous& rendezvous, const Endpoint& endpoint, absl::Duration timeout)
      REQUIRES_ENGINE;
  // In place of Begin; see ConcludeRefused. `peer` is the name as the caller wrote it.
  void Refuse(const absl::Status& status, std::string_view peer, std::string_view session);

  // The step whose abort ends this operation, if any.
  virtual std::optional<int64_t> step() const { return std::nullopt; }
  // The peer has joined the session, or was a member already at Begin.
  virtual void OnPeerPresent() REQUIRES_ENGINE = 0;
  virtual void OnLinkUp() REQUIRES_ENGINE {}
  // The peer departed, or the link to it failed.
  virtual void OnPeerLost(const absl::Status& status) REQUIRES_ENGINE { Interrupt(status, status); }

  // For meters, timelines and status reports.
  struct Summary {
    Activity activity = Activity::kCall;
    uint64_t bytes = 0;
    const Key* key = nullptr;
    Peer* source = nullptr;  // The actual sender, for a receive from any source.
  };
  virtual Summary Summarise() const REQUIRES_ENGINE { return {}; }
  bool IsOf(const Rendezvous& rendezvous) const REQUIRES_ENGINE {
    return rendezvous_ == &rendezvous;
  }
  Instant begun_at() const REQUIRES_ENGINE { return begun_at_; }
  // Such as `send "x" (step 3) to /job:a/replica:0/task:0`.
  std::string DescribeWithPeer() const REQUIRES_ENGINE;
  // Why the operation has not finished.
  std::string ExplainWait() const REQUIRES_ENGINE;

  // Valid from Begin until the operation is interrupted or finishes.
  Peer& peer() const REQUIRES_ENGINE { return *endpoint_.peer; }

 protected:
  Rendezvous& rendezvous() const REQUIRES_ENGINE { return *rendezvous_; }
  const std::optional<DeviceId>& peer_device() const REQUIRES_ENGINE { return endpoint_.device; }
  // Fails unless the peer, which must be present, has the device that the caller named.
  absl::Status CheckPeerDevice() const REQUIRES_ENGINE;
  void Finish(const absl::Status& status) REQUIRES_ENGINE;

  // Such as `send "x" (step 3) to`.
  virtual std::string Describe() const = 0;
  // Why the operation has not finished although the link is up.
  virtual std::string DescribeWait() const REQUIRES_ENGINE = 0;
  // Such as `"x" (step 4) from /job:a/replica:0/task:0 is waiting`, or empty.
  virtual std::string DescribeNearMiss() const REQUIRES_ENGINE { return ""; }
  virtual std::string DescribePeer() const REQUIRES_ENGINE { return peer().text; }
  virtual absl::Status AsRefusal(const absl::Status& status) const { return status; }

 private:
  std::string DescribeCause() const REQUIRES_ENGINE;
  void OnDeadline() REQUIRES_ENGINE;
  void Record(const absl::Status& status) REQUIRES_ENGINE;
  absl::Status InContext(const absl::Status& status, std::string_view peer,
                         std::string_view session) const;

  std::shared_ptr<Operation> self_ GUARDED_BY_ENGINE;
  Rendezvous* rendezvous_ GUARDED_BY_ENGINE = nullptr;
  Endpoint endpoint_ GUARDED_BY_ENGINE;
  RecyclingList<Operation*>::iterator place_ GUARDED_BY_ENGINE;  // In the peer's `operations`.
  Instant begun_at_ GUARDED_BY_ENGINE;
  absl::Duration timeout_ GUARDED_BY_ENGINE;
  ProgressEngine::Timer deadline_;
};

}  // namespace tensorferry
