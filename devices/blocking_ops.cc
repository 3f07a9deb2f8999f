#include "devices/blocking_ops.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "devices/locator.h"

namespace tensorferry {
namespace {

absl::Status Finish(const std::shared_ptr<GpuEvent>& work) { return AwaitGpu(*work, {}).status(); }

absl::Status Pack(const StridedBytes& from, Gpu* gpu, uint64_t offset, MutableBytes to) {
  if (gpu != nullptr) return Finish(gpu->CopyOut({{from, {offset, to.size()}}, Layout(to)}));
  from.Pack(offset, to);
  return absl::OkStatus();
}

absl::Status Unpack(Bytes from, const StridedBytes& to, Gpu* gpu, uint64_t offset) {
  if (gpu != nullptr) return Finish(gpu->CopyIn({Layout(from), {to, {offset, from.size()}}}));
  to.Unpack(offset, from);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> AwaitGpu(const GpuEvent& event, const WaitLimit& wait_limit) {
  do {
    if (const std::optional<absl::Status> outcome = event.Poll()) {
      FERRY_RETURN_IF_ERROR(*outcome);
      return true;
    }
  } while (wait_limit.Pause(std::chrono::microseconds(50)));
  return false;
}

absl::Status AwaitEarlierWork(const GpuEvents& events, const WaitLimit& wait_limit) {
  for (const std::shared_ptr<GpuEvent>& event : events) {
    FERRY_ASSIGN_OR_RETURN(const bool ended, AwaitGpu(*event, wait_limit));
    if (!ended) return wait_limit.GaveUp("the work before it on its stream has not finished");
  }
  return absl::OkStatus();
}

absl::StatusOr<Gpu*> AwaitTensor(const DeviceManager& devices, const TensorView& tensor,
                                 void* stream, const std::stop_token& cancel) {
  FERRY_ASSIGN_OR_RETURN(const StridedBytes bytes, StridedBytes::From(tensor, Access::kRead));
  Locator locator(devices);
  FERRY_ASSIGN_OR_RETURN(Gpu * gpu, locator.Locate(tensor.device, bytes));
  FERRY_ASSIGN_OR_RETURN(const GpuEvents earlier_work, locator.RecordEvents(stream));
  for (const std::shared_ptr<GpuEvent>& work : earlier_work) {
    FERRY_ASSIGN_OR_RETURN(const bool ended, AwaitGpu(*work, {.cancel = cancel}));
    if (!ended) return absl::CancelledError("cancelled");
  }
  return gpu;
}

absl::Status CopyTensor(const TensorView& from, Gpu* from_gpu, const TensorView& to, Gpu* to_gpu) {
  FERRY_ASSIGN_OR_RETURN(const StridedBytes source, StridedBytes::From(from, Access::kRead));
  FERRY_ASSIGN_OR_RETURN(const StridedBytes target, StridedBytes::From(to, Access::kWrite));
  const uint64_t size = source.size();
  if (size == 0) return absl::OkStatus();
  if (from_gpu == to_gpu) {
    if (to_gpu != nullptr)
      return Finish(to_gpu->CopyIn({{source, {0, size}}, {target, {0, size}}}));
    if (target.axes().empty()) return Pack(source, nullptr, 0, {target.base(), size});
    if (source.axes().empty()) return Unpack({source.base(), size}, target, nullptr, 0);
  }
  alignas(double) std::array<std::byte, 16 << 10> scratch;  // NOLINT(*-member-init)
  GpuBuffer stage{scratch, nullptr};
  if (Gpu* gpu = to_gpu != nullptr ? to_gpu : from_gpu) {
    FERRY_ASSIGN_OR_RETURN(stage, gpu->AllocateStaging(std::min<uint64_t>(size, Gpu::kStageSize),
                                                       Gpu::Place::kPinnedHost));
  }
  for (uint64_t offset = 0; offset < size; offset += stage.bytes.size()) {
    const MutableBytes piece = stage.bytes.first(std::min(stage.bytes.size(), size - offset));
    FERRY_RETURN_IF_ERROR(Pack(source, from_gpu, offset, piece));
    FERRY_RETURN_IF_ERROR(Unpack(piece, target, to_gpu, offset));
  }
  return absl::OkStatus();
}

absl::Status Compute(const Elementwise& job, Gpu* gpu) {
  if (gpu != nullptr) return Finish(gpu->Compute(job));
  ComputeOnHost(job);
  return absl::OkStatus();
}

}  // namespace tensorferry
