#pragma once

#include <functional>

#include "absl/functional/function_ref.h"

#include "proto/profiler.pb.h"
#include "telemetry/timeline.h"

namespace tensorferry {

// Answers a profiler's calls from a server's timeline.
class Profiler {
 public:
  // Calls its argument under whichever lock guards the timeline. Null: there is none.
  using WithTimeline = std::function<void(absl::FunctionRef<void(Timeline&)>)>;

  explicit Profiler(WithTimeline with_timeline) : with_timeline_(std::move(with_timeline)) {}

  // From one thread at a time.
  absl::StatusOr<v1::RecordResponse> Record(const v1::RecordRequest& request);
  // For a server that is about to stop, so that its last moments are not missing from a trace.
  void AwaitLastCall() const;

 private:
  const WithTimeline with_timeline_;
  Timeline::Batch batch_;
};

}  // namespace tensorferry
