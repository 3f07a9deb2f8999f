#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <vector>

#include "graph/executor/part.h"
#include "runtime/calls/served_call.h"

namespace tensorferry {

// One step of one part. It runs each node once that has its inputs, and answers the caller when all
// have run. It has no deadline: the caller has, and the call ends if the caller is lost. Used under
// the engine's lock.
class PartRun : public std::enable_shared_from_this<PartRun> {
 public:
  PartRun(std::shared_ptr<Part> part, ServedCall& call, int64_t step);

  void Start();
  // Nobody else may be left to tell the workers that it has sent to.
  void OnCallerLost() { caller_is_lost_ = true; }

 private:
  void Satisfy(uint32_t node);
  void RunReady();
  void Launch(uint32_t node);
  void Send(uint32_t node, Tensor tensor);
  void Receive(uint32_t node);
  void Compute(uint32_t node, std::vector<Tensor> inputs);
  void OnComputed(uint32_t node, KernelCall& call, Instant begin, const absl::Status& status);
  void Keep(uint32_t output, Tensor tensor);
  void OnEnded(uint32_t node, const absl::Status& status);
  void GiveUpTurn(uint32_t node);
  void Abort();

  const std::shared_ptr<Part> part_;
  ProgressEngine& engine_;
  const std::shared_ptr<ServedCall> call_;
  const int64_t step_;
  const Instant begun_at_ = engine_.polled_at();

  std::vector<uint32_t> waits_;
  std::vector<uint32_t> uses_;
  std::vector<Tensor> outputs_;  // Each until its last use.
  std::vector<uint32_t> ready_;  // In the order that they became so.
  size_t launched_ = 0;
  size_t ended_ = 0;
  bool caller_is_lost_ = false;
  std::stop_source cancel_{std::nostopstate};  // Made for the first kernel that leaves this thread.
};

}  // namespace tensorferry
