#include "dataplane/engine/gpu_wait.h"

#include "base/status.h"

namespace tensorferry {

void AfterCopy(ProgressEngine& engine, std::shared_ptr<GpuEvent> copy, GpuCallback then) {
  engine.KeepAwake();
  engine.Watch([copy = std::move(copy), then = std::move(then)] {
    const std::optional<absl::Status> status = copy->Poll();
    if (status) then(*status);
    return status.has_value();
  });
}

std::shared_ptr<GpuEvent> PostAllocation(Gpu& gpu, size_t size, Gpu::Place place,
                                         std::shared_ptr<GpuBuffer> buffer) {
  return gpu.Post([&gpu, size, place, buffer = std::move(buffer)]() -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(*buffer, gpu.AllocateStaging(size, place));
    return absl::OkStatus();
  });
}

void WithStaging(ProgressEngine& engine, Gpu& gpu, size_t size, Gpu::Place place,
                 std::function<void(const absl::StatusOr<GpuBuffer>&)> then) {
  if (std::optional<GpuBuffer> idle = gpu.TakeIdleStaging(size, place)) return then(*idle);
  const auto buffer = std::make_shared<GpuBuffer>();
  AfterCopy(engine, PostAllocation(gpu, size, place, buffer),
            [buffer, then = std::move(then)](const absl::Status& status) {
              status.ok() ? then(*buffer) : then(status);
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
