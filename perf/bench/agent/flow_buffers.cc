#include "perf/bench/gpu_twin.h"

#include <algorithm>

#include "base/clock.h"
#include "base/status.h"
#include "devices/worker_devices.h"

namespace tensorferry {
namespace {

absl::Status Finish(GpuEvent& copy) {
  for (const Instant deadline = After(absl::Minutes(1)); Now() < deadline;) {
    if (std::optional<absl::Status> status = copy.Poll()) return *status;
  }
  return absl::DeadlineExceededError("the GPU did not finish a copy");
}

}  // namespace

absl::StatusOr<GpuTwin> GpuTwin::Of(const StampedBuffer& host, int gpu) {
  FERRY_ASSIGN_OR_RETURN(const DeviceManager devices, OpenDevices({}, {.devices = {{gpu}}}));
  GpuTwin twin;
  twin.host_ = &host;
  twin.gpu_ = devices.gpus()[0];
  FERRY_ASSIGN_OR_RETURN(twin.memory_, twin.gpu_->memory()->Allocate(host.view().byte_size()));
  return twin;
}

TensorView GpuTwin::view() const {
  TensorView view = host_->view();
  view.data = memory_.get();
  view.device = {DeviceType::kGpu, gpu_->index()};
  return view;
}

absl::Status GpuTwin::Copy(Coverage coverage, bool up) const {
  for (const TensorView& part : host_->PartsFor(coverage))
    FERRY_RETURN_IF_ERROR(CopyView(part, up));
  return absl::OkStatus();
}

absl::Status GpuTwin::CopyView(TensorView part, bool up) const {
  FERRY_ASSIGN_OR_RETURN(const StridedBytes on_host, StridedBytes::From(part, Access::kWrite));
  part.data = static_cast<std::byte*>(memory_.get()) +
              (on_host.base() - static_cast<std::byte*>(host_->view().data));
  FERRY_ASSIGN_OR_RETURN(const StridedBytes on_gpu, StridedBytes::From(part, Access::kWrite));
  for (uint64_t at = 0; at < on_gpu.size(); at += Gpu::kStageSize) {
    const Slice slice{&on_gpu, at, std::min<uint64_t>(Gpu::kStageSize, on_gpu.size() - at)};
    FERRY_ASSIGN_OR_RETURN(const GpuBuffer stage,
                           gpu_->Stage(slice.length, Gpu::Place::kPinnedHost));
    if (up) on_host.Pack(at, stage.bytes);
    FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<GpuEvent> copy,
                           up ? gpu_->Unpack(stage.bytes.data(), {&slice, 1})
                              : gpu_->Pack({&slice, 1}, stage.bytes.data()));
    FERRY_RETURN_IF_ERROR(Finish(*copy));
    if (!up) on_host.Unpack(at, stage.bytes);
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
