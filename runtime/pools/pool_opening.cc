#include "runtime/pools/pool_opening.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

std::string RequestToOpen(const std::string& name) {
  v1::PeerRequest request;
  request.mutable_open_pool()->set_name(name);
  return request.SerializeAsString();
}

}  // namespace

PoolOpening::PoolOpening(const std::shared_ptr<ProgressEngine>& engine, std::string name,
                         std::string owner)
    : Completion(engine),
      name_(std::move(name)),
      owner_(std::move(owner)),
      call_(std::make_shared<PeerCall>(engine, RequestToOpen(name_),
                                       absl::StrCat("open the pool ", Quoted(name_), " of"))) {
  call_->set_no_answer_reason("it has not exposed a pool of that name");
}

void PoolOpening::Begin(SessionPort& port, absl::Duration timeout) {
  port.Begin(*call_, owner_, timeout);
  call_->Then([self = shared_from_this()]()
                  REQUIRES_ENGINE { self->Conclude(self->TakeAnswer()); });
}

void PoolOpening::Refuse(const absl::Status& status, std::string_view session) {
  call_->Refuse(status, owner_, session);
  ConcludeRefused(call_->status());
}

void PoolOpening::Interrupt(const absl::Status& status, const absl::Status& for_peer) {
  if (!call_->done()) call_->Interrupt(status, for_peer);
}

absl::Status PoolOpening::TakeAnswer() {
  FERRY_RETURN_IF_ERROR(call_->status());
  FERRY_ASSIGN_OR_RETURN(*pool_, OpenedPool::From(name_, owner_, *call_));
  return absl::OkStatus();
}

}  // namespace tensorferry
