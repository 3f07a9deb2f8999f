#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <vector>

#include "graph/executor/part.h"
#include "runtime/calls/served_call.h"

namespace tensorferry {

// Runs one part for one step: it launches each node whose inputs are ready, and answers the call
// when all have ended. The call and the pending operations keep it alive. It has no deadline of its
// own, because the caller has one, and the call ends if the caller is lost.
class PartRun : public std::enable_shared_from_this<PartRun> {
 public:
  PartRun(std::shared_ptr<Part> part, ServedCall& call, int64_t step) REQUIRES_ENGINE;

  void Start() REQUIRES_ENGINE;
  // A lost caller cannot abort the step on the workers that this part sends to, so Abort will.
  void OnCallerLost() REQUIRES_ENGINE { caller_is_lost_ = true; }

 private:
  void DecrementPending(uint32_t node) REQUIRES_ENGINE;
  void RunReady() REQUIRES_ENGINE;
  void Launch(uint32_t node) REQUIRES_ENGINE;
  void Send(uint32_t node, Tensor tensor) REQUIRES_ENGINE;
  void Receive(uint32_t node) REQUIRES_ENGINE;
  void Compute(uint32_t node, std::vector<Tensor> inputs) REQUIRES_ENGINE;
  void OnComputed(uint32_t node, KernelCall& call, Instant begin, const absl::Status& status)
      REQUIRES_ENGINE;
  void StoreOutput(uint32_t output, Tensor tensor) REQUIRES_ENGINE;
  void OnEnded(uint32_t node, const absl::Status& status) REQUIRES_ENGINE;
  void LeaveRunQueue(uint32_t node) REQUIRES_ENGINE;
  void Abort() REQUIRES_ENGINE;
  void CancelKernels() REQUIRES_ENGINE;

  const std::shared_ptr<Part> part_;
  ProgressEngine& engine_;
  const std::shared_ptr<ServedCall> call_;
  const int64_t step_;
  const Instant begun_at_;

  std::vector<uint32_t> pending_counts_;
  std::vector<uint32_t> use_counts_;
  std::vector<Tensor> outputs_;  // Each is kept until its last use.
  std::vector<uint32_t> ready_;  // Nodes, in the order in which they became ready.
  size_t launched_ = 0;
  size_t ended_ = 0;
  size_t on_threads_ = 0;  // Kernels that are queued or running there.
  bool caller_is_lost_ = false;
  std::atomic<bool> aborted_ = false;          // Keeps queued kernels from starting.
  std::stop_source cancel_{std::nostopstate};  // Made when a kernel first needs a thread.
};

}  // namespace tensorferry
