#include "dataplane/transfer/payload_regions.h"

#include <algorithm>

#include "base/status.h"

namespace tensorferry {
namespace {

constexpr ptrdiff_t kWidestGap = 1 << 20;

std::byte* EndOf(MutableBytes bytes) { return bytes.data() + bytes.size(); }

}  // namespace

PayloadRegions::PayloadRegions(MemoryRegistrar& registrar, const Payload& payload)
    : registrar_(registrar) {
  std::vector<MutableBytes> extents = payload.HostExtents();
  std::sort(extents.begin(), extents.end(),
            [](MutableBytes a, MutableBytes b) { return a.data() < b.data(); });
  for (MutableBytes extent : extents) {
    if (regions_.empty() || extent.data() - EndOf(regions_.back()) > kWidestGap) {
      regions_.push_back(extent);
    } else {
      regions_.back() = {regions_.back().data(), std::max(EndOf(regions_.back()), EndOf(extent))};
    }
  }
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PayloadRegions::At(MutableBytes run) {
  if (last_ != nullptr && last_->Contains(run.data())) return last_;
  const auto region = std::prev(std::upper_bound(
      regions_.begin(), regions_.end(), run.data(),
      [](const std::byte* address, MutableBytes each) { return address < each.data(); }));
  return PinIn(*region, run, [this](MutableBytes wanted) { return registrar_.Pin(wanted); });
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PayloadRegions::OnGpuAt(Gpu& gpu, MutableBytes run) {
  if (last_ != nullptr && last_->Contains(run.data())) return last_;
  FERRY_ASSIGN_OR_RETURN(const GpuAllocation allocation, ShareableAt(gpu, run.data()));
  if (allocation.id == refused_id_ && !refusal_.ok()) return refusal_;
  auto pinned = PinIn(allocation.range, run, [&](MutableBytes wanted) {
    return registrar_.PinOnGpu(gpu, allocation, wanted);
  });
  refused_id_ = allocation.id;
  refusal_ = pinned.status();
  return pinned;
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PayloadRegions::PinIn(
    MutableBytes region, MutableBytes run,
    const std::function<absl::StatusOr<std::shared_ptr<MemoryRegion>>(MutableBytes)>& pin) {
  last_ = nullptr;
  const size_t most = registrar_.largest_pin();
  const size_t start = (run.data() - region.data()) / most * most;
  const MutableBytes piece = region.subspan(start, std::min(most, region.size() - start));

  const MutableBytes own = run.first(std::min<size_t>(run.size(), EndOf(piece) - run.data()));
  // A permuted view comes back to a piece for every run.
  const MutableBytes wanted = visited_.insert(piece.data()).second ? piece : own;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> pinned = pin(wanted);
  // A gap between two tensors need not be mapped.
  if (!pinned.ok() && own.size() < wanted.size()) pinned = pin(own);
  if (pinned.ok()) last_ = *pinned;
  return pinned;
}

absl::StatusOr<GpuAllocation> ShareableAt(const Gpu& gpu, const void* address) {
  const std::optional<GpuAllocation> allocation = gpu.AllocationAt(address);
  if (allocation && allocation->shareable) return *allocation;
  return absl::UnimplementedError(
      "managed, stream-ordered and virtual GPU memory takes one more copy within its GPU");
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PinStage(MemoryRegistrar& registrar, Gpu& gpu,
                                                       MutableBytes stage) {
  FERRY_ASSIGN_OR_RETURN(const GpuAllocation allocation, ShareableAt(gpu, stage.data()));
  return registrar.PinOnGpu(gpu, allocation, allocation.range);
}

}  // namespace tensorferry
