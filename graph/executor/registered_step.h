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

// The sends for a step's feeds and the receives for its fetches, not yet begun.
struct StepTransfers {
  std::vector<std::pair<std::shared_ptr<SendOperation>, const v1::Edge*>> sends;
  std::vector<std::pair<std::shared_ptr<ReceiveOperation>, const v1::Edge*>> receives;
  std::string device;
  bool allocates = true;  // Whether the caller gave no destinations.
  bool in_place = false;  // A destination overlaps a feed, so the fetches wait for the feeds.
};

// The caller's side of a plan whose parts are registered with the workers. It prepares Steps, and
// limits how many are in flight. A Callable and its Steps share it, and any thread may call it.
class RegisteredStep {
 public:
  struct Caller {
    std::shared_ptr<ProgressEngine> engine;
    std::shared_ptr<SessionPort> port;
    DeviceManager devices;  // All of the worker's.
    size_t allocation_limit;
    // Called under the engine lock, and only while the session lasts.
    std::function<void(Nanos latency, bool failed)> count_step;
  };

  RegisteredStep(Caller caller, v1::StepPlan plan, size_t max_in_flight);

  const Caller& caller() const { return caller_; }
  const v1::StepPlan& plan() const { return plan_; }
  uint64_t id() const { return id_; }
  // Negative and random, so that it is very unlikely to be another step's or a user's transfer's.
  int64_t NewStepId() { return next_step_.fetch_add(2); }
  // A register_part call for each part, not yet begun.
  std::vector<std::shared_ptr<PeerCall>> MakeRegistrations(const std::string& caller_name) const;
  // `feeds` and `fetches` are indices into the plan's, and `values` go with `feeds`.
  absl::StatusOr<StepTransfers> Prepare(int64_t step, std::span<const int> feeds,
                                        std::span<const TensorView> values,
                                        std::span<const int> fetches,
                                        const StepOptions& options) const;

  // Whether the members that have the parts are all still there.
  bool IsCurrent() const REQUIRES_ENGINE;
  // Launches `step` now, or once fewer than max_in_flight are running.
  void Admit(Step& step) REQUIRES_ENGINE;
  void OnEnded(Step& step, bool launched) REQUIRES_ENGINE;
  // Refuses new steps, and has the workers drop the parts once the admitted ones have ended.
  void Release() REQUIRES_ENGINE;
  bool released() const REQUIRES_ENGINE { return released_; }

 private:
  absl::Status AddFeed(int64_t step, int feed, const TensorView& value, Locator& locator,
                       StepTransfers& transfers) const;
  void ReleaseIfIdle() REQUIRES_ENGINE;

  const Caller caller_;
  const v1::StepPlan plan_;
  const size_t max_in_flight_;
  const uint64_t id_ = RandomId();
  // Ids are two apart, or the rendezvous would merge aborted ones and could not forget each.
  std::atomic<int64_t> next_step_ = INT64_MIN / 4 * 3 + static_cast<int64_t>(RandomId() >> 2);

  size_t in_flight_ GUARDED_BY_ENGINE = 0;
  std::list<Step*> waiting_ GUARDED_BY_ENGINE;
  bool released_ GUARDED_BY_ENGINE = false;
};

}  // namespace tensorferry
