#include "dataplane/engine/gpu_wait.h"

namespace tensorferry {

void AfterCopy(ProgressEngine& engine, std::shared_ptr<GpuEvent> copy, GpuCallback then) {
  engine.KeepAwake();
  engine.Watch([copy = std::move(copy), then = std::move(then)] {
    const std::optional<absl::Status> status = copy->Poll();
    if (status) then(*status);
    return status.has_value();
  });
}

void GpuWait::Start(ProgressEngine& engine, GpuEvents work, GpuCallback then) {
  then_ = std::make_shared<GpuCallback>(std::move(then));
  engine.Watch([work = std::move(work), weak = std::weak_ptr(then_)]() mutable {
    const std::shared_ptr<GpuCallback> callback = weak.lock();
    if (callback == nullptr) return true;
    absl::Status outcome;
    for (; !work.empty() && outcome.ok(); work.pop_back()) {
      const std::optional<absl::Status> status = work.back()->Poll();
      if (!status) return false;
      outcome = *status;
    }
    (*callback)(outcome);
    return true;
  });
}

}  // namespace tensorferry
