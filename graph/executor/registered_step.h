#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "devices/device_manager.h"
#include "proto/graph.pb.h"
#include "runtime/calls/peer_call.h"
#include "runtime/rendezvous/receive_operation.h"
#include "runtime/rendezvous/send_operation.h"
#include "runtime/session/session_port.h"
#include "tensorferry/step.h"

namespace tensorferry {

class Step;

// A step's feeds and fetches, or some of them, ready to begin.
struct StepTransfers {
  std::vector<std::pair<std::shared_ptr<SendOperation>, const v1::Edge*>> sends;
  std::vector<std::pair<std::shared_ptr<ReceiveOperation>, const v1::Edge*>> receives;
  std::string device;
  bool allocates = true;
  bool in_place = false;  // A destination overlaps a feed, which must have left first.
};

// The caller's side of a plan whose parts the workers have.
class RegisteredStep {
 public:
  struct Caller {
    std::shared_ptr<ProgressEngine> engine;
    std::shared_ptr<SessionPort> port;
    DeviceManager devices;  // All of the worker's.
    size_t allocation_limit;
    // Called under the lock, and only while the session lasts.
    std::function<void(Nanos latency, bool failed)> count_step;
  };

  RegisteredStep(Caller caller, v1::StepPlan plan, size_t max_in_flight);

  // Without the engine's lock.

  const Caller& caller() const { return caller_; }
  const v1::StepPlan& plan() const { return plan_; }
  uint64_t id() const { return id_; }
  // One that no other step or program's transfer has, but by a freak of chance.
  int64_t NewStepId() { return next_step_.fetch_add(2); }
  // One for each part, not yet begun.
  std::vector<std::shared_ptr<PeerCall>> MakeRegistrations(const std::string& caller_name) const;
  // `feeds` and `fetches` are places in the plan, and `values` go with `feeds`.
  absl::StatusOr<StepTransfers> Prepare(int64_t step, std::span<const int> feeds,
                                        std::span<const TensorView> values,
                                        std::span<const int> fetches,
                                        const StepOptions& options) const;

  // Under the lock.

  // Whether the members that have the parts are all still there.
  bool IsCurrent() const;
  // Launches it now, or once there is room.
  void Admit(Step& step);
  void OnEnded(Step& step, bool launched);
  // Takes effect once the steps have ended.
  void Release();
  bool released() const { return released_; }

 private:
  absl::Status AddFeed(int64_t step, int feed, const TensorView& value, Locator& locator,
                       StepTransfers& transfers) const;
  void ReleaseIfIdle();

  const Caller caller_;
  const v1::StepPlan plan_;
  const size_t max_in_flight_;
  const uint64_t id_ = RandomId();
  // Two apart, so that aborted ones never form a run.
  std::atomic<int64_t> next_step_ = INT64_MIN / 4 * 3 + static_cast<int64_t>(RandomId() >> 2);

  size_t in_flight_ = 0;
  std::list<Step*> waiting_;
  bool released_ = false;
};

}  // namespace tensorferry
