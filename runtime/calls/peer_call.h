#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/calls/call_message.h"
#include "runtime/rendezvous/operation.h"

namespace tensorferry {

class PeerCallTable;

// The caller's end of a call.
class PeerCall : public Operation, private Outgoing {
 public:
  // `request` is a serialised PeerRequest. `description` is such as `read the pool "kv" of`.
  PeerCall(std::shared_ptr<ProgressEngine> engine, std::string request, std::string description);

  // Before it begins.
  void SetRequestPayload(Payload bytes) { payload = std::move(bytes); }
  void SetAnswerDestination(Payload bytes) { destination_ = std::move(bytes); }
  void set_urgent() { urgent = true; }
  // What a deadline blames while there is no answer.
  void set_no_answer_reason(const char* reason) { no_answer_reason_ = reason; }

  // Once it is OK.
  const std::string& answer() const { return answer_; }

  std::optional<int64_t> step() const override { return std::nullopt; }
  Summary Summarise() const override;
  void OnPeerPresent() override;
  void OnPeerLost(const absl::Status& status) override { Interrupt(status, status); }
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override;

  // For the table.
  void OnAnswer(std::unique_ptr<Arrival> arrival);
  PayloadReceiver& receiver() { return receiver_; }

 private:
  void OnSent(const absl::Status& status, bool may_have_arrived) override;
  void Settle(const absl::Status& status, const absl::Status& for_peer);
  void FinishIfFree();
  std::string Describe() const override { return description_; }
  std::string DescribeWait() const override;

  std::string request_;
  const std::string description_;
  const char* no_answer_reason_ = "it has not answered";
  Payload destination_;
  std::string answer_;

  PeerCallTable* table_ = nullptr;  // From the arrival until it is settled.
  std::shared_ptr<SendChannel> channel_;
  bool sending_request_ = false;
  bool may_have_arrived_ = false;
  bool answered_ = false;
  PayloadReceiver receiver_;
  std::optional<absl::Status> outcome_;
};

}  // namespace tensorferry
