// One end of a flow. It uses the public API alone, and throws its errors.
#pragma once

#include <memory>
#include <string>

#include "perf/bench/protocol.h"
#include "perf/bench/routine.h"
#include "perf/bench/slots.h"
#include "perf/common/statistics.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::bench {

struct Pass {
  int number = 0;
  Coverage coverage = Coverage::kStamps;
  double seconds = 0;
  bool is_timed = false;
};

// Of the buffers that one end needs.
uint64_t BufferBytes(const Flow& flow, bool is_caller);

class FlowEnd {
 public:
  // Allocates the buffers, which must outlive the worker.
  static std::unique_ptr<FlowEnd> Make(const Flow& flow, const Assignment& assignment, int gpu);

  FlowEnd(const Flow& flow, const Assignment& assignment, int gpu);
  virtual ~FlowEnd() = default;

  // Every end must have this call before any has Run.
  void Attach(Session& session);
  Routine Run(const Pass& pass);
  EndResult Result() const;

 protected:
  virtual void Expose() {}
  virtual Routine Call() = 0;
  virtual Routine Respond() = 0;

  // For the caller: whether the pass wants more than `started` transfers, and that one is over.
  bool Continues(uint64_t started, Instant now) const { return started < least_ || now < end_; }
  void Count(Nanos latency, int messages = 1);
  Future<void> EndPass();
  // For the responder: what came, or nothing at the end of the pass.
  static std::optional<Message> Take(const Future<Message>& receive);

  const Flow flow_;
  const bool is_caller_;
  const std::string peer_;
  const SendOptions to_;
  const RecvOptions from_;
  const std::string name_;  // Unlike that of any other flow.
  Slots slots_;
  Session* session_ = nullptr;
  Coverage coverage_ = Coverage::kEveryByte;
  std::string key_;      // Of this pass's messages.
  uint64_t number_ = 0;  // Of the last message.

 private:
  bool is_timed_ = false;
  uint64_t least_ = 0;
  Instant start_;
  Instant end_;
  double messages_in_pass_ = 0;
  Latencies latencies_;
  EndResult result_;
};

}  // namespace tensorferry::bench
