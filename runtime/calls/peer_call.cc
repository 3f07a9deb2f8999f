#include "runtime/calls/peer_call.h"

#include "base/status.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {

PeerCall::PeerCall(std::shared_ptr<ProgressEngine> engine, std::string request,
                   std::string description)
    : Operation(std::move(engine)),
      request_(std::move(request)),
      description_(std::move(description)) {}

Operation::Summary PeerCall::Summarise() const {
  if (counted_elsewhere_) return {};
  if (payload.size() > 0) return {Activity::kWrite, payload.size()};
  if (answer_is_data_) return {Activity::kRead, answer_.size()};
  return {destination_.size() > 0 ? Activity::kRead : Activity::kCall, destination_.size()};
}

void PeerCall::OnPeerPresent() {
  if (channel_ != nullptr || outcome_) return;
  envelope = CallEnvelope(kRequestPart, 0, std::move(request_), payload.size());
  absl::Status status = CheckPeerDevice();
  status.Update(envelope.CheckLimits());
  if (!status.ok()) return Settle(status, status);
  table_ = &rendezvous().calls().TableFor(peer());
  envelope.key.step = table_->Add(*this);
  channel_ = table_->channel();
  envelope.answer_pull = channel_->EarlyPullFor(destination_);
  sending_request_ = true;
  channel_->Send(*this);
}

void PeerCall::OnSent(const absl::Status& status, bool may_have_arrived) {
  may_have_arrived_ = may_have_arrived;
  sending_request_ = false;
  status.ok() ? FinishIfFree() : Interrupt(status, status);
}

void PeerCall::OnAnswer(std::unique_ptr<IncomingMessage> arrival) {
  Envelope& reply = arrival->envelope;
  answered_ = true;
  if (receiver_.busy() && reply.key.name != kErrorPart) return;
  if (reply.key.name == kErrorPart || reply.payload_size != destination_.size()) {
    const absl::Status status = reply.key.name == kErrorPart
                                    ? DecodeError(reply.meta)
                                    : absl::DataLossError("the answer has the wrong size");
    if (!arrival->eager()) arrival->Reject(status);
    return Settle(status, status);
  }
  answer_ = std::move(reply.meta);
  receiver_.Start(std::move(arrival), destination_,
                  [this](const absl::Status& status) REQUIRES_ENGINE { Settle(status, status); });
}

void PeerCall::Interrupt(const absl::Status& status, const absl::Status& for_peer) {
  if (table_ != nullptr)
    PostCallPart(engine(), channel_, kCancelPart, envelope.key.step, EncodeError(for_peer));
  Settle(status, for_peer);
}

void PeerCall::Settle(const absl::Status& status, const absl::Status& for_peer) {
  if (!outcome_) {
    outcome_ = status;
    if (table_ != nullptr) std::exchange(table_, nullptr)->RemoveOutgoing(envelope.key.step);
    receiver_.End(status, for_peer);
    // After an answer, this only avoids waiting for the request's acknowledgement.
    if (sending_request_ && !settled()) channel_->Withdraw(*this, absl::CancelledError(), for_peer);
  }
  FinishIfFree();
}

void PeerCall::FinishIfFree() {
  if (!outcome_ || sending_request_ || receiver_.busy() || done()) return;
  if (payload.size() == 0 || !may_have_arrived_ || answered_) return Finish(*outcome_);
  Finish(WithMessage(*outcome_,
                     absl::StrCat(outcome_->message(), " (it may have landed, or may yet)")));
}

std::string PeerCall::DescribeWait() const {
  return receiver_.busy() || (sending_request_ && payload.size() > 0)
             ? "its bytes have not all moved"
             : no_answer_reason_;
}

}  // namespace tensorferry
