#pragma once

#include <memory>
#include <vector>

#include "graph/executor/registered_step.h"

namespace tensorferry {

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
