#include "dataplane/transfer/payload_regions.h"

#include <algorithm>

#include "base/status.h"

namespace tensorferry {
namespace {

constexpr ptrdiff_t kWidestGap = 1 << 20;

std::byte* EndOf(MutableBytes bytes) { return bytes.data() + bytes.size(); }

}  // namespace

void PayloadRegions::MergeHostExtents() {
  std::vector<MutableBytes> extents = payload_.HostExtents();
  std::sort(extents.begin(), extents.end(),
            [](MutableBytes a, MutableBytes b) { return a.data() < b.data(); });
  for (MutableBytes extent : extents) {
    if (extents_.empty() || extent.data() - EndOf(extents_.back()) > kWidestGap) {
      extents_.push_back(extent);
    } else {
      extents_.back() = {extents_.back().data(), std::max(EndOf(extents_.back()), EndOf(extent))};
    }
  }
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PayloadRegions::At(MemoryRegistrar& registrar,
                                                                 MutableBytes run) {
  if (last_ != nullptr && last_->Contains(run.data())) return last_;
  if (extents_.empty()) MergeHostExtents();
  const auto extent = std::prev(std::upper_bound(
      extents_.begin(), extents_.end(), run.data(),
      [](const std::byte* address, MutableBytes each) { return address < each.data(); }));
  return RegisterWithin(*extent, run, registrar.max_region_size(),
                        [&](MutableBytes wanted) { return registrar.Register(wanted); });
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PayloadRegions::OnGpuAt(MemoryRegistrar& registrar,
                                                                      Gpu& gpu, MutableBytes run) {
  if (last_ != nullptr && last_->Contains(run.data())) return last_;
  FERRY_ASSIGN_OR_RETURN(const GpuAllocation allocation, ShareableAt(gpu, run.data()));
  if (allocation.id == refused_id_ && !refusal_.ok()) return refusal_;
  auto region = RegisterWithin(
      allocation.range, run, registrar.max_region_size(),
      [&](MutableBytes wanted) { return registrar.RegisterOnGpu(gpu, allocation, wanted); });
  refused_id_ = allocation.id;
  refusal_ = region.status();
  return region;
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PayloadRegions::RegisterWithin(
    MutableBytes extent, MutableBytes run, size_t most,
    const std::function<absl::StatusOr<std::shared_ptr<MemoryRegion>>(MutableBytes)>&
        register_range) {
  last_ = nullptr;
  const size_t start = (run.data() - extent.data()) / most * most;
  const MutableBytes piece = extent.subspan(start, std::min(most, extent.size() - start));

  const MutableBytes own = run.first(std::min<size_t>(run.size(), EndOf(piece) - run.data()));
  // A permuted view comes back to a piece for every run.
  const MutableBytes wanted = visited_.insert(piece.data()).second ? piece : own;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> region = register_range(wanted);
  // A gap between two tensors need not be mapped.
  if (!region.ok() && own.size() < wanted.size()) region = register_range(own);
  if (region.ok()) last_ = *region;
  return region;
}

absl::StatusOr<GpuAllocation> ShareableAt(const Gpu& gpu, const void* address) {
  const std::optional<GpuAllocation> allocation = gpu.AllocationAt(address);
  if (allocation && allocation->shareable) return *allocation;
  return absl::UnimplementedError(
      "managed, stream-ordered and virtual GPU memory takes one more copy within its GPU");
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterStage(MemoryRegistrar& registrar, Gpu& gpu,
                                                            MutableBytes stage) {
  FERRY_ASSIGN_OR_RETURN(const GpuAllocation allocation, ShareableAt(gpu, stage.data()));
  return registrar.RegisterOnGpu(gpu, allocation, allocation.range);
}

}  // namespace tensorferry
