#include "runtime/session/session_port.h"

#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {

void SessionPort::Begin(Operation& operation, const std::string& peer, absl::Duration timeout) {
  const absl::Status status =
      rendezvous_ != nullptr ? rendezvous_->Begin(operation, peer, timeout) : ending_;
  if (!status.ok()) operation.Refuse(status, peer, session_);
}

void SessionPort::Continue(Operation& operation, const std::string& peer, absl::Duration timeout) {
  const absl::Status status =
      rendezvous_ != nullptr ? rendezvous_->Continue(operation, peer, timeout) : ending_;
  if (!status.ok()) operation.Refuse(status, peer, session_);
}

}  // namespace tensorferry
