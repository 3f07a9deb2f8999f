#include "graph/executor/step.h"

#include "graph/executor/step_abort.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {

Step::Step(std::shared_ptr<RegisteredStep> registered)
    : Completion(registered->caller().engine),
      registered_(std::move(registered)),
      port_(*registered_->caller().port),
      id_(registered_->NewStepId()),
      deadline_(engine(), [this]() REQUIRES_ENGINE { OnDeadline(); }) {}

absl::Status Step::InContext(const absl::Status& status) const {
  return WithContext("a step in session " + Quoted(port_.session()), status);
}

void Step::Begin(StepTransfers transfers, absl::Duration timeout, bool is_last) {
  if (port_.rendezvous() == nullptr) return Refuse(port_.ending());
  if (registered_->released()) {
    return Refuse(absl::FailedPreconditionError("the callable has been released"));
  }
  self_ = shared_from_this();
  begun_at_ = Now();
  transfers_ = std::move(transfers);
  has_all_transfers_ = is_last;
  SetDeadline(timeout);
  registered_->Admit(*this);
}

std::shared_ptr<Signal<Fetches>> Step::Continue(StepTransfers transfers, absl::Duration timeout,
                                                bool is_last) {
  auto signal = std::make_shared<Signal<Fetches>>(registered_->caller().engine);
  if (done()) return signal->Interrupt(status(), status()), signal;
  signal_ = signal;
  if (!failure_.ok()) return signal;
  transfers_ = std::move(transfers);
  has_all_transfers_ = is_last;
  SetDeadline(timeout);
  BeginTransfers();
  return signal;
}

void Step::Launch() {
  launched_ = true;
  v1::PeerRequest request;
  request.mutable_run_part()->set_id(registered_->id());
  request.mutable_run_part()->set_step(id_);
  const std::string bytes = request.SerializeAsString();
  for (const v1::Part& part : registered_->plan().parts()) {
    calls_.push_back(
        std::make_shared<PeerCall>(registered_->caller().engine, bytes, "run a step on"));
    port_.Begin(*calls_.back(), part.worker(), absl::InfiniteDuration());
    Track(calls_.back(), open_calls_);
  }
  BeginTransfers();
}

void Step::BeginTransfers() {
  if (!transfers_.in_place) BeginFetches();
  for (const auto& [send, edge] : transfers_.sends) {
    Rendezvous* rendezvous = port_.rendezvous();
    TrackTransfer(send, edge->peer(),
                  rendezvous != nullptr
                      ? rendezvous->Send(*send, edge->peer(), absl::InfiniteDuration())
                      : port_.ending());
  }
  if (open_transfers_ == 0) engine().Defer([self = self_]() REQUIRES_ENGINE { self->Advance(); });
}

void Step::BeginFetches() {
  for (const auto& [receive, edge] : transfers_.receives) {
    Rendezvous* rendezvous = port_.rendezvous();
    const RecvOptions options{edge->peer(), id_, transfers_.device};
    TrackTransfer(receive, edge->peer(),
                  rendezvous != nullptr
                      ? rendezvous->Receive(*receive, options, absl::InfiniteDuration())
                      : port_.ending());
  }
}

void Step::TrackTransfer(const std::shared_ptr<Operation>& transfer, const std::string& peer,
                         const absl::Status& begun) {
  if (!begun.ok()) transfer->Refuse(begun, peer, port_.session());
  Track(transfer, open_transfers_);
}

void Step::Track(const std::shared_ptr<Operation>& operation, size_t& count) {
  ++count;
  operation->Then([self = self_, operation, &count]() REQUIRES_ENGINE {
    --count;
    const absl::Status& status = operation->status();
    const bool secondary = !status.ok() && IsSecondary(status);
    self->saw_secondary_ |= secondary;  // The part that failed first will say why.
    if (!status.ok() && !secondary) self->Fail(status);
    self->Advance();
  });
}

void Step::Interrupt(const absl::Status& status, const absl::Status& /*for_peer*/) {
  Fail(InContext(status));
  engine().Defer([self = shared_from_this()]() REQUIRES_ENGINE { self->Advance(); });
}

void Step::Fail(const absl::Status& status) {
  if (!failure_.ok()) return;
  // A transfer's hint and marks do not hold for the step, whose messages are now dropped.
  failure_ = absl::Status(status.code(), WithoutHint(status).message());
  deadline_.Cancel();
  if (!launched_) return registered_->OnEnded(*this, /*launched=*/false);
  if (port_.rendezvous() == nullptr) return;
  for (const std::shared_ptr<PeerCall>& call : calls_) {
    if (!call->done()) call->Interrupt(FailedElsewhere(), FailedElsewhere());
  }
  port_.rendezvous()->AbortGraphStep(id_, FailedElsewhere());
  // Tell every part: one that has ended, or never began, may hold the step's messages too.
  for (const v1::Part& part : registered_->plan().parts()) {
    SendOneWay(registered_->caller().engine, port_, part.worker(), AbortRequest(id_));
  }
}

void Step::Advance() {
  if (done()) return;
  if (saw_secondary_ && open_calls_ == 0) Fail(InContext(absl::AbortedError("it was aborted")));
  if (open_transfers_ == 0 && failure_.ok() && std::exchange(transfers_.in_place, false)) {
    BeginFetches();
  }
  if (open_transfers_ > 0) return;
  if (failure_.ok() && !has_all_transfers_ && !saw_secondary_) {
    deadline_.Cancel();
    if (signal_ != nullptr) std::exchange(signal_, nullptr)->Raise(TakeFetches());
    return;
  }
  if (open_calls_ > 0) return;

  deadline_.Cancel();
  if (failure_.ok()) fetches_ = TakeFetches();
  transfers_ = {};
  calls_.clear();
  if (port_.rendezvous() != nullptr) {
    registered_->caller().count_step(Now() - begun_at_, !failure_.ok());
  }
  engine().timeline().AddSince(begun_at_, Activity::kStep, "", port_.session(), failure_, id_);
  if (launched_) registered_->OnEnded(*this, /*launched=*/true);
  Conclude(failure_);
  if (const auto signal = std::exchange(signal_, nullptr)) {
    failure_.ok() ? signal->Raise(std::move(fetches_)) : signal->Interrupt(failure_, failure_);
  }
  engine().Retire(std::move(self_));
}

Fetches Step::TakeFetches() {
  Fetches fetches;
  if (!transfers_.allocates) return fetches;
  for (const auto& [receive, edge] : transfers_.receives) fetches.push_back(receive->TakeTensor());
  return fetches;
}

void Step::SetDeadline(absl::Duration timeout) {
  timeout_ = timeout;
  deadline_.Set(After(timeout));
}

void Step::OnDeadline() {
  std::vector<std::string> busy;
  for (size_t i = 0; i < calls_.size(); ++i) {
    if (!calls_[i]->done()) busy.push_back(registered_->plan().parts(static_cast<int>(i)).worker());
  }
  const std::string cause = !launched_     ? "the steps before it are still in flight"
                            : busy.empty() ? "its feeds and fetches have not all moved"
                                           : "it has not finished on " + ListNames(busy);
  Interrupt(Error(absl::StatusCode::kDeadlineExceeded, "timed out after ",
                  absl::FormatDuration(timeout_), ": ", cause),
            FailedElsewhere());
}

}  // namespace tensorferry
