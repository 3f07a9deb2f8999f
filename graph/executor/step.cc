#include "graph/executor/step.h"

#include <algorithm>

#include "absl/strings/str_join.h"

#include "graph/executor/step_abort.h"
#include "runtime/rendezvous/rendezvous.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

absl::Status CheckFeed(const v1::StepPlan::Feed& feed, const TensorView& value) {
  const auto& shape = feed.shape().value();
  const auto agrees = [](int64_t wanted, int64_t given) { return wanted < 0 || wanted == given; };
  if ((feed.dtype().empty() || feed.dtype() == NameOf(value.dtype)) &&
      (!feed.has_shape() ||
       std::equal(shape.begin(), shape.end(), value.shape.begin(), value.shape.end(), agrees))) {
    return absl::OkStatus();
  }
  return Invalid("it is ", DescribeTensor(value.dtype, value.shape), " where the graph has ",
                 feed.dtype(), feed.has_shape() ? "[" + absl::StrJoin(shape, ",") + "]" : "");
}

bool Overlap(std::span<const TensorView> feeds, std::span<const TensorView> destinations) {
  const auto extent_of = [](const TensorView& view) {
    return StridedBytes::From(view, Access::kRead).value_or(StridedBytes()).Extent();
  };
  std::vector<MutableBytes> written(destinations.size());
  std::transform(destinations.begin(), destinations.end(), written.begin(), extent_of);
  return !written.empty() && std::any_of(feeds.begin(), feeds.end(), [&](const TensorView& feed) {
    const MutableBytes read = extent_of(feed);
    return std::any_of(written.begin(), written.end(), [&](MutableBytes each) {
      return each.data() < read.data() + read.size() && read.data() < each.data() + each.size();
    });
  });
}

// Two fetches may share a destination only if they name the same tensor.
absl::Status CheckOverlap(const v1::StepPlan& plan, std::span<const int> fetches,
                          const StepTransfers& transfers) {
  if (fetches.size() < 2) return absl::OkStatus();
  std::vector<Destination> out;
  out.reserve(fetches.size());
  for (size_t i = 0; i < fetches.size(); ++i) {
    out.push_back(
        {plan.fetches(fetches[i]).tensor(), &transfers.receives[i].first->lone_destination()});
  }
  FERRY_ASSIGN_OR_RETURN(const std::vector<Tie> ties, CheckDestinations(out));
  for (const auto& [first, other] : ties) {
    if (out[first].name != out[other].name) return OverlapError(out[first].name, out[other].name);
  }
  return absl::OkStatus();
}

}  // namespace

RegisteredStep::RegisteredStep(Caller caller, v1::StepPlan plan, size_t max_in_flight)
    : caller_(std::move(caller)), plan_(std::move(plan)), max_in_flight_(max_in_flight) {}

std::vector<std::shared_ptr<PeerCall>> RegisteredStep::MakeRegistrations(
    const std::string& caller_name) const {
  v1::PeerRequest request;
  v1::RegisterPart& registration = *request.mutable_register_part();
  registration.set_id(id_);
  registration.set_caller(caller_name);
  registration.set_session_version(plan_.session_version());
  std::vector<std::shared_ptr<PeerCall>> calls;
  for (const v1::Part& part : plan_.parts()) {
    *registration.mutable_part() = part;
    calls.push_back(std::make_shared<PeerCall>(caller_.engine, request.SerializeAsString(),
                                               "register a part with"));
  }
  return calls;
}

absl::StatusOr<StepTransfers> RegisteredStep::Prepare(int64_t step, std::span<const int> feeds,
                                                      std::span<const TensorView> values,
                                                      std::span<const int> fetches,
                                                      const StepOptions& options) const {
  if (values.size() != feeds.size()) {
    return Invalid("it has ", feeds.size(), " feeds, but was given ", values.size(), " tensors");
  }
  StepTransfers transfers{{}, {}, options.device, options.out.empty()};
  if (!transfers.allocates && options.out.size() != fetches.size()) {
    return Invalid("it has ", fetches.size(), " fetches, but `out` has ", options.out.size(),
                   " tensors");
  }
  if (!options.device.empty()) {
    FERRY_ASSIGN_OR_RETURN(const DeviceName device, DeviceName::Parse(options.device));
    FERRY_ASSIGN_OR_RETURN(const std::optional<DeviceId> id, device.device());
    if (id) FERRY_RETURN_IF_ERROR(caller_.devices.Find(*id).status());
  }
  Locator locator(caller_.devices);
  for (size_t i = 0; i < feeds.size(); ++i) {
    const absl::Status status = AddFeed(step, feeds[i], values[i], locator, transfers);
    if (!status.ok())
      return WithContext("the feed " + Quoted(plan_.feeds(feeds[i]).tensor()), status);
  }
  for (size_t i = 0; i < fetches.size(); ++i) {
    const v1::StepPlan::Fetch& fetch = plan_.fetches(fetches[i]);
    auto receive = std::make_shared<ReceiveOperation>(caller_.engine, Key{fetch.edge().key(), step},
                                                      caller_.allocation_limit);
    const absl::Status status =
        transfers.allocates ? absl::OkStatus() : receive->SetDestination(options.out[i], locator);
    if (!status.ok()) return WithContext("the destination of " + Quoted(fetch.tensor()), status);
    transfers.receives.emplace_back(std::move(receive), &fetch.edge());
  }
  if (!transfers.allocates) FERRY_RETURN_IF_ERROR(CheckOverlap(plan_, fetches, transfers));
  transfers.in_place = Overlap(values, options.out);
  FERRY_ASSIGN_OR_RETURN(const GpuEvents earlier_work, locator.RecordEvents(options.stream));
  for (const auto& [send, edge] : transfers.sends) send->payload.earlier_work = earlier_work;
  for (const auto& [receive, edge] : transfers.receives) {
    if (!transfers.allocates) receive->WaitFor(earlier_work);
  }
  return transfers;
}

absl::Status RegisteredStep::AddFeed(int64_t step, int feed, const TensorView& value,
                                     Locator& locator, StepTransfers& transfers) const {
  FERRY_RETURN_IF_ERROR(CheckFeed(plan_.feeds(feed), value));
  for (const v1::Edge& edge : plan_.feeds(feed).edges()) {
    auto send = std::make_shared<SendOperation>(caller_.engine, Key{edge.key(), step}, "");
    FERRY_RETURN_IF_ERROR(send->SetTensors(value, locator));
    transfers.sends.emplace_back(std::move(send), &edge);
  }
  return absl::OkStatus();
}

bool RegisteredStep::IsCurrent() const {
  Rendezvous* rendezvous = caller_.port->rendezvous();
  if (rendezvous == nullptr) return false;
  return std::all_of(plan_.parts().begin(), plan_.parts().end(), [&](auto& part) REQUIRES_ENGINE {
    return rendezvous->HasMember(part.worker(), part.member_id());
  });
}

void RegisteredStep::Admit(Step& step) {
  if (in_flight_ == max_in_flight_) return waiting_.push_back(&step);
  ++in_flight_;
  step.Launch();
}

void RegisteredStep::OnEnded(Step& step, bool launched) {
  if (!launched) {
    waiting_.erase(std::find(waiting_.begin(), waiting_.end(), &step));
  } else if (waiting_.empty()) {
    --in_flight_;
    ReleaseIfIdle();
  } else {
    Step* next = waiting_.front();
    waiting_.pop_front();
    next->Launch();
  }
}

void RegisteredStep::Release() {
  if (!std::exchange(released_, true)) ReleaseIfIdle();
}

void RegisteredStep::ReleaseIfIdle() {
  if (!released_ || in_flight_ > 0) return;
  v1::PeerRequest request;
  request.set_release_part(id_);
  for (const v1::Part& part : plan_.parts()) {
    SendOneWay(caller_.engine, *caller_.port, part.worker(), request);
  }
}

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
