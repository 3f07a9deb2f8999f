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

// The serving end of a call. It keeps itself alive until it has ended. Used under the engine's
// lock.
class ServedCall : private Outgoing, public std::enable_shared_from_this<ServedCall> {
 public:
  ServedCall(ProgressEngine& engine, PeerCallTable& table, std::unique_ptr<Arrival> arrival);
  // False if it has failed already.
  bool Open();

  const v1::PeerRequest& request() const { return request_; }
  uint64_t caller_id() const { return caller_id_; }
  // Whether it can no longer be answered.
  bool over() const { return outcome_.has_value(); }

  // One of these two, once. The second answers when the arrival's bytes are in `destination`.
  void Answer(std::string meta = {}, Payload bytes = {});
  void Take(Payload destination);
  // At any time.
  void Fail(const absl::Status& status);
  // Runs `then` once it has ended and uses no memory, outside whatever ended it.
  void OnEnd(std::function<void(const absl::Status&)> then) { on_end_.push_back(std::move(then)); }

  // For the table.
  PayloadReceiver& receiver() { return receiver_; }

 private:
  void OnSent(const absl::Status& status, bool may_have_arrived) override;
  void Settle(const absl::Status& status);
  void Record(const absl::Status& status);
  void EndIfFree();

  ProgressEngine& engine_;
  PeerCallTable* table_;  // Until it is settled.
  const std::shared_ptr<SendChannel> channel_;
  const uint64_t caller_id_;
  const int64_t id_;
  const Instant arrived_at_ = engine_.polled_at();
  std::unique_ptr<Arrival> arrival_;  // While its bytes wait to be taken.
  v1::PeerRequest request_;

  Payload destination_;
  PayloadReceiver receiver_;
  bool answering_ = false;
  std::optional<absl::Status> outcome_;
  std::vector<std::function<void(const absl::Status&)>> on_end_;
  std::shared_ptr<ServedCall> self_;
};

// The calls that use some memory. Copies share them. Used under the engine's lock.
class CallSet {
 public:
  void Add(ServedCall& call);
  size_t size() const { return state_->calls.size(); }
  void FailAll(const absl::Status& status);
  // Runs `then` when there is none, maybe at once.
  void WhenEmpty(ProgressEngine::Closure then);

 private:
  struct State {
    absl::flat_hash_map<ServedCall*, std::shared_ptr<ServedCall>> calls;
    std::vector<ProgressEngine::Closure> when_empty;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tensorferry
