#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/calls/call_message.h"
#include "runtime/rendezvous/operation.h"

namespace tensorferry {

class PeerCallTable;

// The client's end of a call. It finishes once its outcome is known and its payloads are free.
class PeerCall : public Operation, private OutgoingMessage {
 public:
  // `request` is a serialised PeerRequest. `description` is such as `read the pool "kv" of`.
  PeerCall(std::shared_ptr<ProgressEngine> engine, std::string request, std::string description);

  // Before Begin.
  void SetRequestPayload(Payload bytes) { payload = std::move(bytes); }
  void SetAnswerDestination(Payload bytes) { destination_ = std::move(bytes); }
  void set_urgent() { urgent = true; }
  // Has metrics and traces count the answer itself as bytes that were read.
  void set_answer_is_data() { answer_is_data_ = true; }
  // Has them count none of its bytes, which are part of another transfer.
  void set_counted_elsewhere() { counted_elsewhere_ = true; }
  // The cause that a timeout's message gives if no answer has come.
  void set_no_answer_reason(const char* reason) { no_answer_reason_ = reason; }

  // Valid once the call has succeeded.
  const std::string& answer() const { return answer_; }

  Summary Summarise() const override REQUIRES_ENGINE;
  void OnPeerPresent() override REQUIRES_ENGINE;
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;

  // Cancels it, unless it is done.
  void Abandon() REQUIRES_ENGINE {
    if (!done()) Interrupt(absl::CancelledError(), absl::AbortedError("the caller has given up"));
  }

  // For PeerCallTable.
  void OnAnswer(std::unique_ptr<IncomingMessage> arrival) REQUIRES_ENGINE;
  PayloadReceiver& receiver() { return receiver_; }

 private:
  void OnSent(const absl::Status& status, bool may_have_arrived) override REQUIRES_ENGINE;
  void Settle(const absl::Status& status, const absl::Status& for_peer) REQUIRES_ENGINE;
  void FinishIfFree() REQUIRES_ENGINE;
  std::string Describe() const override { return description_; }
  std::string DescribeWait() const override REQUIRES_ENGINE;

  std::string request_;
  const std::string description_;
  const char* no_answer_reason_ = "it has not answered";
  Payload destination_;
  std::string answer_;
  bool answer_is_data_ = false;
  bool counted_elsewhere_ = false;

  PeerCallTable* table_ GUARDED_BY_ENGINE = nullptr;  // From the request until Settle.
  std::shared_ptr<SendChannel> channel_ GUARDED_BY_ENGINE;
  bool sending_request_ GUARDED_BY_ENGINE = false;
  bool may_have_arrived_ GUARDED_BY_ENGINE = false;
  bool answered_ GUARDED_BY_ENGINE = false;
  PayloadReceiver receiver_;
  std::optional<absl::Status> outcome_ GUARDED_BY_ENGINE;
};

}  // namespace tensorferry
