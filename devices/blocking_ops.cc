#include "devices/blocking_ops.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "devices/locator.h"

namespace tensorferry {
namespace {

// Within a GPU, larger pieces would only need more staging.
constexpr uint64_t kPieceOnOneGpu = 32 << 20;

absl::Status Finish(const absl::StatusOr<std::shared_ptr<GpuEvent>>& work) {
  return work.ok() ? AwaitGpu(**work, {}).status() : work.status();
}

absl::Status Pack(const Slice& from, Gpu* gpu, std::byte* to) {
  if (gpu != nullptr) return Finish(gpu->Pack({&from, 1}, to));
  from.tensor->Pack(from.offset, {to, from.length});
  return absl::OkStatus();
}

absl::Status Unpack(const std::byte* from, const Slice& to, Gpu* gpu) {
  if (gpu != nullptr) return Finish(gpu->Unpack(from, {&to, 1}));
  to.tensor->Unpack(to.offset, {from, to.length});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> AwaitGpu(GpuEvent& event, const WaitLimit& wait_limit) {
  do {
    if (const std::optional<absl::Status> outcome = event.Poll()) {
      FERRY_RETURN_IF_ERROR(*outcome);
      return true;
    }
  } while (wait_limit.Pause(std::chrono::microseconds(50)));
  return false;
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
  const bool packs = from_gpu == to_gpu && target.axes().empty();
  const bool unpacks = from_gpu == to_gpu && source.axes().empty();
  alignas(double) std::array<std::byte, 16 << 10> scratch;  // NOLINT(*-member-init)
  GpuBuffer stage{scratch, nullptr};
  if (Gpu* gpu = to_gpu != nullptr ? to_gpu : from_gpu; gpu != nullptr && !packs && !unpacks) {
    FERRY_ASSIGN_OR_RETURN(stage,
                           gpu->AllocateStaging(std::min<uint64_t>(source.size(), Gpu::kStageSize),
                                                Gpu::Place::kPinnedHost));
  }
  const uint64_t piece = packs || unpacks ? kPieceOnOneGpu : stage.bytes.size();
  for (uint64_t offset = 0; offset < source.size(); offset += piece) {
    const uint64_t length = std::min(piece, source.size() - offset);
    std::byte* packed = packs     ? target.base() + offset
                        : unpacks ? source.base() + offset
                                  : stage.bytes.data();
    if (packs || !unpacks) FERRY_RETURN_IF_ERROR(Pack({&source, offset, length}, from_gpu, packed));
    if (!packs) FERRY_RETURN_IF_ERROR(Unpack(packed, {&target, offset, length}, to_gpu));
  }
  return absl::OkStatus();
}

absl::Status Compute(const Elementwise& job, Gpu* gpu) {
  if (gpu != nullptr) return Finish(gpu->Compute(job));
  ComputeOnHost(job);
  return absl::OkStatus();
}

}  // namespace tensorferry
