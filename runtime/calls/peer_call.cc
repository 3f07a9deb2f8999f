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
  if (payload.size() > 0) return {Activity::kWrite, payload.size()};
  return {destination_.size() > 0 ? Activity::kRead : Activity::kCall, destination_.size()};
}

void PeerCall::OnPeerPresent() {
  if (channel_ != nullptr || outcome_) return;
  envelope = CallEnvelope(kAsk, 0, std::move(request_), payload.size());
  absl::Status status = CheckPeerDevice();
  status.Update(envelope.CheckLimits());
  if (!status.ok()) return Settle(status, status);
  line_ = &rendezvous().calls().LineTo(peer());
  envelope.key.step = line_->Add(*this);
  channel_ = line_->channel();
  asking_ = true;
  channel_->Send(*this);
}

void PeerCall::OnSent(const absl::Status& status, bool may_have_arrived) {
  may_have_arrived_ = may_have_arrived;
  asking_ = false;
  status.ok() ? FinishIfFree() : Interrupt(status, status);
}

void PeerCall::OnAnswer(std::unique_ptr<Arrival> arrival) {
  Envelope& reply = arrival->envelope;
  answered_ = true;
  if (intake_.busy() && reply.key.name != kError) return;
  if (reply.key.name == kError || reply.payload_size != destination_.size()) {
    const absl::Status status = reply.key.name == kError
                                    ? DecodeError(reply.meta)
                                    : absl::DataLossError("the answer has the wrong size");
    if (!arrival->eager()) arrival->Reject(status);
    return Settle(status, status);
  }
  answer_ = std::move(reply.meta);
  intake_.Start(std::move(arrival), destination_,
                [this](const absl::Status& status) { Settle(status, status); });
}

void PeerCall::Interrupt(const absl::Status& status, const absl::Status& for_peer) {
  if (line_ != nullptr) Post(engine(), channel_, kCancel, envelope.key.step, EncodeError(for_peer));
  Settle(status, for_peer);
}

void PeerCall::Settle(const absl::Status& status, const absl::Status& for_peer) {
  if (!outcome_) {
    outcome_ = status;
    if (line_ != nullptr) std::exchange(line_, nullptr)->RemoveAsked(envelope.key.step);
    intake_.End(status, for_peer);
    // After an answer, this only spares waiting for the acknowledgement.
    if (asking_ && !settled()) channel_->Withdraw(*this, absl::CancelledError(), for_peer);
  }
  FinishIfFree();
}

void PeerCall::FinishIfFree() {
  if (!outcome_ || asking_ || intake_.busy() || done()) return;
  if (payload.size() == 0 || !may_have_arrived_ || answered_) return Finish(*outcome_);
  Finish(Error(outcome_->code(), outcome_->message(), " (it may have landed, or may yet)"));
}

std::string PeerCall::DescribeWait() const {
  return intake_.busy() || (asking_ && payload.size() > 0) ? "its bytes have not all moved"
                                                           : silence_;
}

}  // namespace tensorferry
