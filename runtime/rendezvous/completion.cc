#include "runtime/rendezvous/completion.h"

#include "base/status.h"

namespace tensorferry {

absl::Status Completion::Wait(absl::Duration timeout) {
  if (latch_.is_open()) return status_;
  FERRY_RETURN_IF_ERROR(fork_guard_.Check());
  if (engine_->Await(latch_, After(timeout))) return status_;
  return StillPendingError(absl::StrCat("not done after a wait of ", absl::FormatDuration(timeout),
                                        "; the transfer goes on"));
}

void Completion::Cancel() {
  if (done()) return;
  const ProgressEngine::Lock lock(*engine_);
  if (done()) return;
  Interrupt(absl::CancelledError("cancelled"), absl::AbortedError("the other end cancelled it"));
}

void Completion::OnDone(std::function<void()> callback) {
  if (done()) return callback();
  const ProgressEngine::Lock lock(*engine_);
  done() ? engine_->PostCallback(std::move(callback)) : callbacks_.push_back(std::move(callback));
}

void Completion::Then(ProgressEngine::Closure next) {
  if (done()) return engine_->Defer(std::move(next));
  next_ = std::move(next);
}

void Completion::ConcludeRefused(absl::Status status) {
  Conclude(AsRefusedCall(std::move(status)));
}

void Completion::Conclude(absl::Status status) {
  // A user may abort a step, or fail an op, with the result of a wait that ran out. This work is
  // over, so its status must lose that mark.
  status_ = status.ok() ? std::move(status) : WithoutStillPending(std::move(status));
  for (std::function<void()>& callback : callbacks_) engine_->PostCallback(std::move(callback));
  callbacks_.clear();
  if (next_) engine_->Defer(std::exchange(next_, nullptr));
  engine_->Open(latch_);
}

}  // namespace tensorferry
