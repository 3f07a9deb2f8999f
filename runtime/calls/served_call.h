#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "proto/peer.pb.h"
#include "runtime/calls/call_message.h"

namespace tensorferry {

class PeerCallTable;

// The server's end of a call. It runs under the engine lock and keeps itself alive until it ends.
class ServedCall : private OutgoingMessage, public std::enable_shared_from_this<ServedCall> {
 public:
  using EndCallback = std::function<void(const absl::Status&)>;

  ServedCall(ProgressEngine& engine, PeerCallTable& table,
             std::unique_ptr<IncomingMessage> arrival);
  // Parses the request. If it is malformed, fails the call and returns false.
  bool Open() REQUIRES_ENGINE;

  const v1::PeerRequest& request() const { return request_; }
  uint64_t caller_id() const { return caller_id_; }
  // Whether the call can no longer be answered.
  bool over() const REQUIRES_ENGINE { return outcome_.has_value(); }

  // Call one of these three, once. Take receives the request's payload and then answers.
  void Answer(std::string meta = {}, Payload bytes = {}) REQUIRES_ENGINE;
  // As Answer, but metrics and traces count `data` as bytes that were read.
  void AnswerWithData(std::string data) REQUIRES_ENGINE {
    data_size_ = data.size();
    Answer(std::move(data));
  }
  void Take(Payload destination) REQUIRES_ENGINE;
  // May be called at any time.
  void Fail(const absl::Status& status) REQUIRES_ENGINE;
  // Defers `then` until the call has ended and no longer uses any payload.
  void OnEnd(EndCallback then) REQUIRES_ENGINE { on_end_.push_back(std::move(then)); }
  // Calls `then` if the answer's payload reaches the caller's destination, before any later request
  // is served. False if this call would not learn of that.
  bool OnDelivery(ProgressEngine::Closure then) REQUIRES_ENGINE {
    if (early_pull) on_delivery_ = std::move(then);
    return early_pull.has_value();
  }

  // For PeerCallTable.
  PayloadReceiver& receiver() { return receiver_; }

 private:
  void OnSent(const absl::Status& status, bool may_have_arrived) override REQUIRES_ENGINE;
  void Settle(const absl::Status& status) REQUIRES_ENGINE;
  void Record(const absl::Status& status) REQUIRES_ENGINE;
  void EndIfFree() REQUIRES_ENGINE;

  ProgressEngine& engine_;
  PeerCallTable* table_;  // Until Settle.
  const std::shared_ptr<SendChannel> channel_;
  const uint64_t caller_id_;
  const int64_t id_;
  const Instant arrived_at_ = engine_.polled_at();
  std::unique_ptr<IncomingMessage> arrival_;  // The request, while its payload waits for Take.
  v1::PeerRequest request_;

  Payload destination_;
  PayloadReceiver receiver_;
  uint64_t data_size_ = 0;
  bool answering_ = false;
  std::optional<absl::Status> outcome_;
  ProgressEngine::Closure on_delivery_;
  std::vector<EndCallback> on_end_;
  std::shared_ptr<ServedCall> self_;
};

// The served calls that use some memory, so that its owner can fail them or wait for them to end.
class CallSet {
 public:
  void Add(ServedCall& call) REQUIRES_ENGINE;
  void FailAll(const absl::Status& status) REQUIRES_ENGINE;
  // Runs `then` when no call is left, maybe at once.
  void WhenEmpty(ProgressEngine::Closure then) REQUIRES_ENGINE;

 private:
  struct State {
    absl::flat_hash_map<ServedCall*, std::shared_ptr<ServedCall>> calls;
    std::vector<ProgressEngine::Closure> when_empty;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();  // The calls may outlive the set.
};

}  // namespace tensorferry
