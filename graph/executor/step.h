#pragma once

#include <memory>
#include <vector>

#include "graph/executor/registered_step.h"

namespace tensorferry {

// One step, as its caller runs it: a call to each part, the feeds and the fetches. It ends once all
// of those have, so no buffer is then in use. It keeps itself alive from Begin until then.
class Step : public Completion, public std::enable_shared_from_this<Step> {
 public:
  explicit Step(std::shared_ptr<RegisteredStep> registered);

  int64_t id() const { return id_; }
  // Once it is OK.
  const Fetches& fetches() const { return fetches_; }
  // Ends one that could not begin. Needs no lock if nobody else has it.
  void Refuse(const absl::Status& status) { Conclude(AsRefusedCall(InContext(status))); }

  // Under the engine's lock.

  void Begin(StepTransfers transfers, absl::Duration timeout, bool is_last = true);
  // After a Begin or Continue that was not the last, and whose transfers have ended. The signal
  // tells when these have, or if they are the last or anything fails, when the step has.
  std::shared_ptr<Signal<Fetches>> Continue(StepTransfers transfers, absl::Duration timeout,
                                            bool is_last);
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override;
  // For the registered step.
  void Launch();

 private:
  void BeginTransfers();
  void BeginFetches();
  void TrackTransfer(const std::shared_ptr<Operation>& transfer, const std::string& peer,
                     const absl::Status& begun);
  void Track(const std::shared_ptr<Operation>& operation, size_t& count);
  void Fail(const absl::Status& status);
  void Advance();
  Fetches TakeFetches();
  void SetDeadline(absl::Duration timeout);
  void OnDeadline();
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
  bool saw_consequence_ = false;
  Fetches fetches_;
};

}  // namespace tensorferry
