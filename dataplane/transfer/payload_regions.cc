#include "dataplane/transfer/payload_regions.h"

#include <algorithm>
#include <bit>

#include "base/clock.h"
#include "base/status.h"

namespace tensorferry {
namespace {

constexpr ptrdiff_t kWidestGap = 1 << 20;
constexpr size_t kSmallestCell = 64 << 10;
constexpr Nanos kSlowRegistration = std::chrono::milliseconds(2);

std::byte* EndOf(MutableBytes bytes) { return bytes.data() + bytes.size(); }

}  // namespace

MutableBytes CellOf(MutableBytes extent, const std::byte* address, size_t cell_size) {
  const size_t at = address - extent.data();
  const size_t into_cell = reinterpret_cast<uintptr_t>(address) % cell_size;
  return extent.first(std::min(extent.size(), at + cell_size - into_cell))
      .subspan(at - std::min(at, into_cell));
}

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

const PayloadRegions::Entry* PayloadRegions::Find(MemoryRegistrar& registrar, Gpu* gpu,
                                                  MutableBytes run) {
  const auto after = std::ranges::upper_bound(by_address_, run.data(), {}, &Entry::begin);
  if (after != by_address_.begin() && run.data() < after[-1].end) return &after[-1];
  return Add(registrar, gpu, run);
}

// Not inlined, so that Find stays small.
[[gnu::noinline]] const PayloadRegions::Entry* PayloadRegions::Add(MemoryRegistrar& registrar,
                                                                   Gpu* gpu, MutableBytes run) {
  const Instant start = Now();
  absl::StatusOr<std::shared_ptr<MemoryRegion>> region =
      gpu != nullptr ? OnGpu(registrar, *gpu, run) : OnHost(registrar, run);
  failure_ = region.status();
  if (!region.ok()) return nullptr;
  was_slow_ |= Now() - start > kSlowRegistration;
  held_bytes_ += (*region)->range.size();
  return Hold(*std::move(region));
}

const PayloadRegions::Entry* PayloadRegions::Hold(std::shared_ptr<MemoryRegion> region) {
  const Entry entry{region->range.data(), EndOf(region->range), region.get(),
                    static_cast<uint32_t>(held_.size())};
  // It replaces the entries that it covers, which would hide it from the search.
  const auto first = std::ranges::lower_bound(by_address_, entry.begin, {}, &Entry::begin);
  const auto last = std::find_if(first, by_address_.end(),
                                 [&](const Entry& other) { return other.end > entry.end; });
  held_.push_back(std::move(region));
  return &*by_address_.insert(by_address_.erase(first, last), entry);
}

PayloadRegions::Regions PayloadRegions::TakeHeld() {
  Regions taken = std::move(held_);
  Clear();
  if (!taken.empty()) Hold(taken.back());
  return taken;
}

void PayloadRegions::Clear() {
  held_.clear();
  by_address_.clear();
  last_ = nullptr;
  held_bytes_ = 0;
  was_slow_ = false;
}

MutableBytes PayloadRegions::PieceFor(const MemoryRegistrar& registrar, MutableBytes extent,
                                      MutableBytes run) {
  // A cell near the extent's own size bounds what an overlap with its neighbours can cost.
  const size_t most = registrar.max_region_size();
  const size_t cell = std::min(most, std::max(kSmallestCell, 2 * std::bit_ceil(extent.size())));
  const MutableBytes piece = CellOf(extent, run.data(), cell);
  if (registrar.caches()) return piece;
  // Scattered runs come back to a piece in every grant, or touch many pieces in one.
  const bool worth_it = held_bytes_ < 2 * most && visited_.insert(piece.data()).second;
  return worth_it ? piece : CellOf(run, run.data(), cell);
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PayloadRegions::OnHost(MemoryRegistrar& registrar,
                                                                     MutableBytes run) {
  if (std::shared_ptr<MemoryRegion> region = registrar.FindRegistered(run.data())) return region;
  if (extents_.empty()) MergeHostExtents();
  const auto extent =
      std::prev(std::ranges::upper_bound(extents_, run.data(), {}, &MutableBytes::data));
  const MutableBytes piece = PieceFor(registrar, *extent, run);
  const MutableBytes own = run.first(std::min<size_t>(run.size(), EndOf(piece) - run.data()));
  // A gap between two runs need not be mapped. Finding that out again for each would be slow.
  if (own.size() < piece.size() && !refused_pieces_.contains(piece.data())) {
    if (auto region = registrar.Register(piece); region.ok()) return region;
    refused_pieces_.insert(piece.data());
  }
  return registrar.Register(own);
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> PayloadRegions::OnGpu(MemoryRegistrar& registrar,
                                                                    Gpu& gpu, MutableBytes run) {
  FERRY_ASSIGN_OR_RETURN(const GpuAllocation allocation, ShareableAt(gpu, run.data()));
  if (allocation.id == refused_id_ && !refusal_.ok()) return refusal_;
  auto region =
      registrar.RegisterOnGpu(gpu, allocation, PieceFor(registrar, allocation.range, run));
  refused_id_ = allocation.id;
  refusal_ = region.status();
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
