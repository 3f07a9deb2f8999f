#include "runtime/calls/served_call.h"

#include "runtime/calls/call_table.h"

namespace tensorferry {

ServedCall::ServedCall(ProgressEngine& engine, PeerCallTable& table,
                       std::unique_ptr<IncomingMessage> arrival)
    : engine_(engine),
      table_(&table),
      channel_(table.channel()),
      caller_id_(table.peer().member_id),
      id_(arrival->envelope.key.step),
      arrival_(std::move(arrival)) {
  early_pull = arrival_->envelope.answer_pull;
}

bool ServedCall::Open() {
  self_ = shared_from_this();
  if (!request_.ParseFromString(arrival_->envelope.meta)) {
    Fail(absl::DataLossError("the request is malformed"));
  } else if (arrival_->eager() && arrival_->envelope.payload_size == 0) {
    arrival_.reset();  // So that a call which waits holds no credit.
  } else if (!request_.move_blocks().write()) {
    Fail(absl::DataLossError("only a write carries bytes"));
  }
  return !over();
}

void ServedCall::Answer(std::string meta, Payload bytes) {
  if (over()) return;
  envelope = CallEnvelope(kAnswerPart, id_, std::move(meta), bytes.size());
  if (absl::Status status = envelope.CheckLimits(); !status.ok()) return Fail(status);
  if (channel_->closed()) return Fail(absl::UnavailableError("the link has failed"));
  if (bytes.size() == 0) {
    PostCallPart(engine_, channel_, kAnswerPart, id_, std::move(envelope.meta));
    return Settle(absl::OkStatus());
  }
  payload = std::move(bytes);
  answering_ = true;
  channel_->Send(*this);
}

void ServedCall::Take(Payload destination) {
  if (destination.size() != (arrival_ != nullptr ? arrival_->envelope.payload_size : 0)) {
    return Fail(absl::DataLossError("the write has the wrong size"));
  }
  if (arrival_ == nullptr) return Answer();
  destination_ = std::move(destination);
  receiver_.Start(std::move(arrival_), destination_,
                  [this](const absl::Status& status) REQUIRES_ENGINE {
                    status.ok() ? Answer() : Fail(status);
                    EndIfFree();
                  });
}

void ServedCall::Fail(const absl::Status& status) {
  if (over()) return;
  PostCallPart(engine_, channel_, kErrorPart, id_, EncodeError(status));
  Settle(status);
}

void ServedCall::OnSent(const absl::Status& status, bool /*may_have_arrived*/) {
  answering_ = false;
  if (const auto then = std::exchange(on_delivery_, nullptr); then && status.ok()) then();
  if (!over()) status.ok() ? Settle(status) : Fail(status);
  EndIfFree();
}

void ServedCall::Record(const absl::Status& status) {
  const uint64_t read = payload.size() + data_size_;
  Event event{.begin = arrived_at_,
              .bytes = read + destination_.size(),
              .activity = read > 0 ? Activity::kServeRead : Activity::kServeWrite,
              .code = Event::CodeOf(status)};
  if (event.bytes > 0) table_->peer().Record(engine_, event, "");
}

void ServedCall::Settle(const absl::Status& status) {
  if (engine_.recording()) Record(status);
  outcome_ = status;
  std::exchange(table_, nullptr)->RemoveServed(id_);
  if (const auto arrival = std::exchange(arrival_, nullptr);
      arrival != nullptr && !arrival->eager()) {
    arrival->Reject(status);
  }
  receiver_.End(status, status);
  if (answering_ && !settled()) channel_->Withdraw(*this, status, status);
  EndIfFree();
}

void ServedCall::EndIfFree() {
  if (!over() || answering_ || receiver_.busy() || self_ == nullptr) return;
  engine_.Defer([self = std::move(self_)] {
    for (const auto& then : std::exchange(self->on_end_, {})) then(*self->outcome_);
  });
}

void CallSet::Add(ServedCall& call) {
  state_->calls.emplace(&call, call.shared_from_this());
  call.OnEnd([state = state_, &call](const absl::Status&) {
    state->calls.erase(&call);
    if (!state->calls.empty()) return;
    for (const ProgressEngine::Closure& then : std::exchange(state->when_empty, {})) then();
  });
}

void CallSet::FailAll(const absl::Status& status) {
  // Calls leave the set only in a deferred task, so iterating is safe.
  for (const auto& [address, call] : state_->calls) call->Fail(status);
}

void CallSet::WhenEmpty(ProgressEngine::Closure then) {
  if (state_->calls.empty()) return then();
  state_->when_empty.push_back(std::move(then));
}

}  // namespace tensorferry
