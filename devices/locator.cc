#include "devices/locator.h"

#include <algorithm>

#include "base/status.h"

namespace tensorferry {
namespace {

// GPU memory takes addresses in blocks of this size.
constexpr uintptr_t kAddressBlock = 2 << 20;

absl::Status Mislabelled(const std::optional<GpuAllocation>& found, DeviceId claimed) {
  return Invalid("the view's device is ", ToString(claimed), " but its data is ",
                 found ? "on " + ToString({DeviceType::kGpu, found->gpu}) : "on no GPU");
}

}  // namespace

absl::StatusOr<Gpu*> Locator::Locate(DeviceId id, const StridedBytes& tensor) {
  if (id == DeviceId() && devices_.gpus().empty()) return nullptr;
  FERRY_ASSIGN_OR_RETURN(const Device* device, devices_.Find(id));
  Gpu* gpu = device->gpu;
  if (tensor.size() == 0) return gpu;
  FERRY_RETURN_IF_ERROR(gpu == nullptr ? CheckOnHost(tensor.base())
                                       : CheckOnGpu(*gpu, tensor.Extent()));
  if (gpu == nullptr) return gpu;
  if (std::count(used_.begin(), used_.end(), gpu) == 0) used_.push_back(gpu);
  // A few runs need no kernel, and should not wait for them.
  if (++gpu_tensors_ > Gpu::kMaxPlainRuns || !tensor.axes().empty()) gpu->LoadKernels();
  return gpu;
}

absl::Status Locator::CheckOnHost(const std::byte* address) {
  const uintptr_t block = reinterpret_cast<uintptr_t>(address) / kAddressBlock + 1;
  if (devices_.gpus().empty() || std::exchange(last_host_block_, block) == block) {
    return absl::OkStatus();
  }
  const std::optional<GpuAllocation> found = devices_.gpus()[0]->AllocationAt(address);
  return found && !found->managed ? Mislabelled(found, DeviceId()) : absl::OkStatus();
}

absl::Status Locator::CheckOnGpu(Gpu& gpu, MutableBytes extent) {
  std::optional<GpuAllocation>& found = last_allocation_;
  if (!found || !found->Covers(extent)) found = gpu.AllocationAt(extent.data());
  if (!found || (found->gpu != gpu.index() && !found->managed)) {
    return Mislabelled(found, {DeviceType::kGpu, gpu.index()});
  }
  if (!gpu.CanUse(*found)) return Invalid("its memory is not of the GPU's primary CUDA context");
  if (found->Covers(extent) || !gpu.AllocationsOf(extent).empty()) return absl::OkStatus();
  if (!found->shareable) return Invalid("the view runs past the end of the mapped GPU memory");
  return Invalid("the view runs past the end of its GPU allocation of ", found->range.size(),
                 " bytes");
}

void Locator::Preload() const {
  for (Gpu* gpu : used_) {
    gpu->LoadKernels();
    gpu->ReserveStaging();
  }
}

absl::Status Locator::CheckAmong(const DeviceManager& session_devices) const {
  for (const Gpu* gpu : used_) {
    FERRY_RETURN_IF_ERROR(session_devices.Find(DeviceId{DeviceType::kGpu, gpu->index()}).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<GpuEvents> Locator::RecordEvents(void* stream) const {
  GpuEvents events;
  // Host memory too may be in use by a stream, if the caller names one.
  if (used_.empty() && stream != nullptr && !devices_.gpus().empty()) {
    Gpu* likeliest = devices_.LikeliestGpu();
    Gpu& gpu = likeliest != nullptr ? *likeliest : *devices_.gpus()[0];
    FERRY_ASSIGN_OR_RETURN(events.emplace_back(), gpu.RecordEvent(stream));
  }
  for (Gpu* gpu : used_) {
    FERRY_ASSIGN_OR_RETURN(events.emplace_back(), gpu->RecordEvent(stream));
  }
  return events;
}

}  // namespace tensorferry
