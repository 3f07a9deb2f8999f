#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "base/system.h"
#include "dataplane/progress_engine.h"
#include "runtime/peer.h"
#include "tensorferry/future.h"

namespace tensorferry {

class Rendezvous;

// What is behind a future: something that a session does with one peer, under a deadline.
// It keeps itself alive from Begin until it finishes.
class Operation : public internal::FutureState, public std::enable_shared_from_this<Operation> {
 public:
  explicit Operation(std::shared_ptr<ProgressEngine> engine);

  // Without the engine's lock.

  bool done() const override { return latch_.is_open() || fork_guard_.forked(); }
  absl::Status Wait(absl::Duration timeout) override;
  void Cancel() override;
  void OnDone(std::function<void()> callback) override;
  // Ends an operation that could not begin. `peer` is as the caller wrote it.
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
  // Ends it with `status` once its buffers are free. An end that it has involved learns `for_peer`.
  virtual void Interrupt(const absl::Status& status, const absl::Status& for_peer) = 0;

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
  void Conclude(absl::Status status);
  absl::Status InContext(const absl::Status& status, std::string_view peer,
                         std::string_view session) const;

  const std::shared_ptr<ProgressEngine> engine_;
  const ForkGuard fork_guard_;
  ProgressEngine::Latch latch_;
  absl::Status status_;  // Fixed once the latch is open.

  std::shared_ptr<Operation> self_;
  Rendezvous* rendezvous_ = nullptr;
  Endpoint endpoint_;
  std::list<Operation*>::iterator place_;
  absl::Duration timeout_;
  ProgressEngine::Timer deadline_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace tensorferry
