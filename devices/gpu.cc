#include "devices/gpu.h"

namespace tensorferry {

std::vector<GpuAllocation> Gpu::AllocationsOf(Bytes extent) const {
  std::vector<GpuAllocation> found;
  for (const std::byte* next = extent.data(); next < extent.data() + extent.size();
       next = found.back().end()) {
    const std::optional<GpuAllocation> allocation = AllocationAt(next);
    if (!allocation) return {};
    // Other allocations adjoin only by chance.
    if (!found.empty() &&
        (found[0].shareable || allocation->shareable || allocation->gpu != found[0].gpu)) {
      return {};
    }
    found.push_back(*allocation);
  }
  return found;
}

}  // namespace tensorferry
