#pragma once

#include <functional>

#include "absl/functional/function_ref.h"

#include "proto/profiler.pb.h"
#include "telemetry/timeline.h"

namespace tensorferry {

// Answers a TraceCollector's calls from a server's timeline. Monitoring owns it.
class Profiler {
 public:
  // Calls its argument under the lock that guards the timeline. Null if there is no timeline.
  using WithTimeline = std::function<void(absl::FunctionRef<void(Timeline&)>)>;

  explicit Profiler(WithTimeline with_timeline) : with_timeline_(std::move(with_timeline)) {}

  // Runs on the RpcServer's thread.
  absl::StatusOr<v1::RecordResponse> Record(const v1::RecordRequest& request);
  // Waits briefly for a final Record call, so that a trace has a stopping server's last spans.
  void AwaitLastCall() const;

 private:
  const WithTimeline with_timeline_;
  Timeline::Batch batch_;
};

}  // namespace tensorferry
