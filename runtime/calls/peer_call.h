#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/calls/call_message.h"
#include "runtime/rendezvous/operation.h"

namespace tensorferry {

class CallLine;

// The caller's end of a call.
class PeerCall : public Operation, private Outgoing {
 public:
  // `request` is a serialised PeerRequest. `description` is such as `read the pool "kv" of`.
  PeerCall(std::shared_ptr<ProgressEngine> engine, std::string request, std::string description);

  // Before it begins.
  void SendWithAsk(Payload bytes) { payload = std::move(bytes); }
  void ReceiveWithAnswer(Payload bytes) { destination_ = std::move(bytes); }
  void set_urgent() { urgent = true; }
  // What a deadline blames while there is no answer.
  void set_silence(const char* silence) { silence_ = silence; }

  // Once it is OK.
  const std::string& answer() const { return answer_; }

  std::optional<int64_t> step() const override { return std::nullopt; }
  Summary Summarise() const override;
  void OnPeerPresent() override;
  void OnPeerLost(const absl::Status& status) override { Interrupt(status, status); }
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override;

  // For the line.
  void OnAnswer(std::unique_ptr<Arrival> arrival);
  Intake& intake() { return intake_; }

 private:
  void OnSent(const absl::Status& status, bool may_have_arrived) override;
  void Settle(const absl::Status& status, const absl::Status& for_peer);
  void FinishIfFree();
  std::string Describe() const override { return description_; }
  std::string DescribeWait() const override;

  std::string request_;
  const std::string description_;
  const char* silence_ = "it has not answered";
  Payload destination_;
  std::string answer_;

  CallLine* line_ = nullptr;  // From the ask until it is settled.
  std::shared_ptr<SendChannel> channel_;
  bool asking_ = false;
  bool may_have_arrived_ = false;
  bool answered_ = false;
  Intake intake_;
  std::optional<absl::Status> outcome_;
};

}  // namespace tensorferry
