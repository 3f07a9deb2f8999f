#include "perf/bench/agent/flow_buffers.h"

#include <algorithm>

#include "base/clock.h"
#include "devices/device_manager.h"

namespace tensorferry::bench {
namespace {

absl::Status WaitForCopy(GpuEvent& copy) {
  for (const Instant deadline = After(absl::Minutes(1)); Now() < deadline;) {
    if (std::optional<absl::Status> status = copy.Poll()) return *status;
  }
  return absl::DeadlineExceededError("the GPU did not finish a copy");
}

}  // namespace

FlowBuffers::FlowBuffers(size_t count, uint64_t size, uint64_t block_size, int gpu) {
  for (size_t i = 0; i < count; ++i)
    host_.push_back(Checked(StampedBuffer::Allocate(size, block_size)));
  if (gpu < 0) return;
  const DeviceManager devices = Checked(OpenDevices({}, {.devices = {{gpu}}}));
  gpu_ = devices.gpus()[0];
  for (size_t i = 0; i < count; ++i) mirrors_.push_back(Checked(gpu_->memory()->Allocate(size)));
}

void FlowBuffers::Copy(size_t slot, Coverage coverage, bool to_gpu) const {
  for (TensorView& part : host_[slot].PartsFor(coverage)) {
    const StridedBytes on_host = Checked(StridedBytes::From(part, Access::kWrite));
    part.data = static_cast<std::byte*>(mirrors_[slot].get()) +
                (on_host.base() - static_cast<std::byte*>(host_[slot].view().data));
    const StridedBytes on_gpu = Checked(StridedBytes::From(part, Access::kWrite));
    for (uint64_t at = 0; at < on_gpu.size(); at += Gpu::kStageSize) {
      const Slice slice{&on_gpu, at, std::min<uint64_t>(Gpu::kStageSize, on_gpu.size() - at)};
      const GpuBuffer stage = Checked(gpu_->AllocateStaging(slice.length, Gpu::Place::kPinnedHost));
      if (to_gpu) on_host.Pack(at, stage.bytes);
      const auto copy = Checked(to_gpu ? gpu_->Unpack(stage.bytes.data(), {&slice, 1})
                                       : gpu_->Pack({&slice, 1}, stage.bytes.data()));
      Check(WaitForCopy(*copy));
      if (!to_gpu) on_host.Unpack(at, stage.bytes);
    }
  }
}

}  // namespace tensorferry::bench
