#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/ownership.h"
#include "devices/gpu.h"
#include "perf/bench/agent/coroutine.h"
#include "perf/bench/protocol.h"
#include "perf/common/checked.h"
#include "perf/common/stamped_buffer.h"
#include "perf/common/statistics.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::bench {

// A FlowEndpoint's buffers, one for each slot of its window. On a GPU, each is a mirror of a host
// buffer in which the pattern is written and checked. Calls wait for the GPU, and throw on errors
// and wrong bytes.
class FlowBuffers {
 public:
  // Host memory if `gpu` is negative.
  FlowBuffers(size_t count, uint64_t size, uint64_t block_size, int gpu);

  size_t size() const { return host_.size(); }
  TensorView View(size_t slot) const {
    TensorView view = host_[slot].view();
    if (gpu_ != nullptr) {
      view.data = mirrors_[slot].get();
      view.device = {DeviceType::kGpu, gpu_->index()};
    }
    return view;
  }

  void Write(size_t slot, uint64_t number, Coverage coverage) {
    host_[slot].Write(number, coverage);
    if (gpu_ != nullptr) Copy(slot, coverage, /*to_gpu=*/true);
  }
  void Verify(size_t slot, uint64_t number, Coverage coverage) const {
    Require(OnHost(slot, coverage).Holds(number, coverage));
  }
  void VerifyBlocks(Coverage coverage, const std::vector<int64_t>& from,
                    const std::vector<int64_t>& to) const {
    Require(OnHost(0, coverage).HoldsBlocks(0, coverage, from, to));
  }

 private:
  const StampedBuffer& OnHost(size_t slot, Coverage coverage) const {
    if (gpu_ != nullptr) Copy(slot, coverage, /*to_gpu=*/false);
    return host_[slot];
  }
  static void Require(bool intact) {
    if (!intact) Check(absl::DataLossError("the bytes that arrived were not the ones sent"));
  }
  // Copies only the bytes that `coverage` covers.
  void Copy(size_t slot, Coverage coverage, bool to_gpu) const;

  std::vector<StampedBuffer> host_;
  Gpu* gpu_ = nullptr;
  std::vector<MemoryOwner> mirrors_;
};

// One run of every flow of a trial: the full check, the warm-up, or a timed repeat.
struct Pass {
  int number = 0;
  Coverage coverage = Coverage::kStamps;
  double seconds = 0;
  bool is_timed = false;
};

// The memory that one end of the flow needs.
uint64_t BufferBytes(const Flow& flow, bool is_caller);

// One end of a flow; workloads.cc has a subclass for each workload. The agent owns it for one
// trial, and runs it on the op's thread. It uses only the public API, and throws StatusError.
class FlowEndpoint {
 public:
  // Allocates the buffers, which must outlive the worker.
  static std::unique_ptr<FlowEndpoint> Make(const Flow& flow, const Assignment& assignment,
                                            int gpu);

  FlowEndpoint(const Flow& flow, const Assignment& assignment, int gpu);
  virtual ~FlowEndpoint() = default;

  // Must be called on every endpoint before Run is called on any.
  void Attach(Session& session);
  Coroutine Run(const Pass& pass);
  EndpointResult Result() const;

 protected:
  virtual void Expose() {}
  virtual Coroutine Call() = 0;
  virtual Coroutine Respond() = 0;

  // For the caller: whether to start another transfer after `started` of them.
  bool WantsMore(uint64_t started, Instant now) const {
    return started < min_transfers_ || now < end_;
  }
  void RecordLatency(Nanos latency, int messages = 1);
  Future<void> EndPass();
  // For the responder. Returns nullopt at the end of the pass.
  static std::optional<Message> WaitForMessage(const Future<Message>& receive);

  const Flow flow_;
  const bool is_caller_;
  const std::string peer_;
  const SendOptions to_;
  const RecvOptions from_;
  const std::string name_;  // Unique among the flows.
  FlowBuffers buffers_;
  Session* session_ = nullptr;
  Coverage coverage_ = Coverage::kEveryByte;
  std::string key_;      // The key of this pass's messages.
  uint64_t number_ = 0;  // The number of the last message.

 private:
  bool is_timed_ = false;
  uint64_t min_transfers_ = 0;
  Instant start_;
  Instant end_;
  double messages_in_pass_ = 0;
  Latencies latencies_;
  EndpointResult result_;
};

}  // namespace tensorferry::bench
