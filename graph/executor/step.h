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

// One step as its caller runs it: a call to each part, plus the feeds and the fetches. It is done
// once all of those are, so no buffer is then in use. It keeps itself alive from Begin until then.
class Step : public Completion, public std::enable_shared_from_this<Step> {
 public:
  explicit Step(std::shared_ptr<RegisteredStep> registered);

  int64_t id() const { return id_; }
  // Valid once the step has succeeded.
  const Fetches& fetches() const { return fetches_; }
  // Ends a step that could not begin. It needs no lock while nobody else has the step.
  void Refuse(const absl::Status& status) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    Conclude(AsRefusedCall(InContext(status)));
  }

  // `is_last` is false for a partial run, which gives further transfers to Continue.
  void Begin(StepTransfers transfers, absl::Duration timeout, bool is_last = true) REQUIRES_ENGINE;
  // Call it once the earlier transfers have ended. The signal is raised when these have ended too,
  // or, if they are the last or anything fails, when the step has.
  std::shared_ptr<Signal<Fetches>> Continue(StepTransfers transfers, absl::Duration timeout,
                                            bool is_last) REQUIRES_ENGINE;
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;
  // RegisteredStep calls this when the step may run.
  void Launch() REQUIRES_ENGINE;

 private:
  void BeginTransfers() REQUIRES_ENGINE;
  void BeginFetches() REQUIRES_ENGINE;
  void TrackTransfer(const std::shared_ptr<Operation>& transfer, const std::string& peer,
                     const absl::Status& begun) REQUIRES_ENGINE;
  void Track(const std::shared_ptr<Operation>& operation, size_t& count) REQUIRES_ENGINE;
  void Fail(const absl::Status& status) REQUIRES_ENGINE;
  void Advance() REQUIRES_ENGINE;
  Fetches TakeFetches() REQUIRES_ENGINE;
  void SetDeadline(absl::Duration timeout) REQUIRES_ENGINE;
  void OnDeadline() REQUIRES_ENGINE;
  absl::Status InContext(const absl::Status& status) const;

  const std::shared_ptr<RegisteredStep> registered_;
  SessionPort& port_;
  const int64_t id_;
  std::shared_ptr<Step> self_;
  Instant begun_at_;
  absl::Duration timeout_;
  ProgressEngine::Timer deadline_;

  bool launched_ = false;
  bool has_all_transfers_ = false;
  std::vector<std::shared_ptr<PeerCall>> calls_;  // One for each part.
  StepTransfers transfers_;
  size_t open_calls_ = 0;
  size_t open_transfers_ = 0;
  std::shared_ptr<Signal<Fetches>> signal_;

  absl::Status failure_;
  bool saw_secondary_ = false;
  Fetches fetches_;
};

}  // namespace tensorferry
