#include "devices/allocation_check.h"

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

std::vector<uint64_t> AllocationCheck::ListIds() const {
  std::vector<uint64_t> ids;
  if (gpu_ == nullptr) return ids;
  for (const GpuAllocation& allocation : gpu_->AllocationsOf(extent_)) ids.push_back(allocation.id);
  return ids;
}

absl::Status AllocationCheck::Check(std::string_view name) const {
  return ListIds() == ids_ ? absl::OkStatus() : GpuMemoryIsGone(name);
}

absl::Status GpuMemoryIsGone(std::string_view name) {
  return Error(absl::StatusCode::kFailedPrecondition, "the GPU memory of the tensor",
               name.empty() ? "" : " " + Quoted(name),
               " has been freed or unmapped while it was in use");
}

}  // namespace tensorferry
