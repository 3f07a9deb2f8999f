#include "runtime/rendezvous/operation_chain.h"

#include "base/status.h"

namespace tensorferry {

void OperationChain::Begin(absl::Duration timeout) {
  deadline_ = After(timeout);
  Operation& first = *steps_.front().operation;
  port_->Begin(first, peer_, timeout);
  first.Then([self = shared_from_this()]() REQUIRES_ENGINE { self->Advance(); });
}

void OperationChain::Advance() {
  const Step last = std::move(steps_.front());
  steps_.pop_front();
  const absl::Status outcome = last.may_fail ? absl::OkStatus() : last.operation->status();
  if (!outcome.ok() && last.context != nullptr) return Conclude(WithContext(last.context, outcome));
  while (!steps_.empty() && steps_.front().is_needless && steps_.front().is_needless())
    steps_.pop_front();
  if (!outcome.ok() || steps_.empty()) return Conclude(outcome);
  Operation& next = *steps_.front().operation;
  port_->Continue(next, peer_, TimeUntil(deadline_));
  next.Then([self = shared_from_this()]() REQUIRES_ENGINE { self->Advance(); });
}

void OperationChain::Interrupt(const absl::Status& status, const absl::Status& for_peer) {
  // The steps after an interrupted one never begin, and must not seem to have succeeded.
  if (steps_.size() > 1) steps_.front().may_fail = false;
  Operation& current = *steps_.front().operation;
  if (!current.done()) current.Interrupt(status, for_peer);
}

}  // namespace tensorferry
