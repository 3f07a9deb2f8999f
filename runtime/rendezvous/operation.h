#pragma once

#include <memory>
#include <string>

#include "runtime/rendezvous/completion.h"
#include "runtime/rendezvous/peer.h"

namespace tensorferry {

class Rendezvous;

// Something that a session does with one peer, under a deadline.
// It keeps itself alive from Begin until it finishes.
class Operation : public Completion, public std::enable_shared_from_this<Operation> {
 public:
  explicit Operation(std::shared_ptr<ProgressEngine> engine);

  // Ends an operation that could not begin. `peer` is as the caller wrote it. Needs no lock
  // if nobody else has the operation.
  void Refuse(const absl::Status& status, std::string_view peer, std::string_view session);

  // Under the lock.

  void Begin(Rendezvous& rendezvous, const Endpoint& endpoint, absl::Duration timeout);

  // The step whose abort ends it, if any.
  virtual std::optional<int64_t> step() const = 0;
  // The peer is a member, at last or from the start.
  virtual void OnPeerPresent() = 0;
  virtual void OnLinkUp() {}
  // The peer departed, or the link to it failed.
  virtual void OnPeerLost(const absl::Status& status) = 0;

  // For those who watch.
  struct Summary {
    Activity activity = Activity::kCall;
    uint64_t bytes = 0;
    const Key* key = nullptr;
    Peer* source = nullptr;  // If `peer` stands for any.
  };
  virtual Summary Summarise() const { return {}; }
  bool IsOf(const Rendezvous& rendezvous) const { return rendezvous_ == &rendezvous; }
  Instant begun_at() const { return begun_at_; }
  // Such as `send "x" (step 3) to /job:a/replica:0/task:0`.
  std::string DescribeWithPeer() const;
  // Why it has not finished.
  std::string ExplainWait() const;

  // Valid from Begin until it is interrupted or finishes.
  Peer& peer() const { return *endpoint_.peer; }

 protected:
  Rendezvous& rendezvous() const { return *rendezvous_; }
  const std::optional<DeviceId>& peer_device() const { return endpoint_.device; }
  // Whether the present peer has the device that the caller named.
  absl::Status CheckPeerDevice() const;
  void Finish(const absl::Status& status);

  // Such as `send "x" (step 3) to`.
  virtual std::string Describe() const = 0;
  // Why it has not finished although the link is up.
  virtual std::string DescribeWait() const = 0;
  virtual absl::Status AsRefusal(const absl::Status& status) const { return status; }

 private:
  void OnDeadline();
  void Record(const absl::Status& status);
  absl::Status InContext(const absl::Status& status, std::string_view peer,
                         std::string_view session) const;

  std::shared_ptr<Operation> self_;
  Rendezvous* rendezvous_ = nullptr;
  Endpoint endpoint_;
  RecyclingList<Operation*>::iterator place_;
  Instant begun_at_;
  absl::Duration timeout_;
  ProgressEngine::Timer deadline_;
};

}  // namespace tensorferry
