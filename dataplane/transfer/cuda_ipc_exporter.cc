#include "dataplane/transfer/cuda_ipc_exporter.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/link/link.h"
#include "devices/allocation_check.h"

namespace tensorferry {
namespace {

// A cancelled transfer waits for its copy, which then takes under 0.1 s even over PCIe.
constexpr uint64_t kMaxIpcGrantSize = 1 << 30;
// Shorter runs are packed first, since reading them from another GPU would waste most of each
// access.
constexpr uint64_t kMinIpcRun = 32;
// The driver does not report a free, so exports are checked in turn.
constexpr Nanos kFreedCheckInterval = std::chrono::milliseconds(100);
constexpr int kExportsPerCheck = 512;

void SortExports(std::vector<GpuExport>& exports) {
  std::ranges::sort(exports, {}, &GpuExport::start);
  const auto same = [](const GpuExport& a, const GpuExport& b) { return a.start == b.start; };
  exports.erase(std::unique(exports.begin(), exports.end(), same), exports.end());
}

}  // namespace

CudaIpcExporter::CudaIpcExporter(Link& link)
    : link_(link), timer_(link.engine(), [this]() REQUIRES_ENGINE { LookForFreed(); }) {}

absl::StatusOr<std::optional<CudaIpcGrant>> CudaIpcExporter::Grant(const Payload& payload,
                                                                   uint64_t offset,
                                                                   const PullOptions& options) {
  uint64_t most = kMaxIpcGrantSize;
  if (!options.gathers) {  // Loading the reader's kernels would wait for its GPU.
    const uint64_t run = payload.RunAt(offset).size();
    if (run < kMinDirectGpuRun && offset + run < payload.size()) return std::nullopt;
    most = std::min(most, run);
  }
  CudaIpcGrant grant;
  Gpu& gpu = *payload.GpuAt(offset);
  absl::Status status;
  const auto accept = [&](const StridedBytes& tensor, MutableBytes extent) {
    link_.engine().AssertLocked();
    if (tensor.run_size() < kMinIpcRun && !tensor.axes().empty()) return false;
    status = Add(gpu, extent, options.maps_virtual, grant);
    return status.ok();
  };
  const uint64_t size = payload.StretchWhile(offset, most, accept);
  if (absl::IsFailedPrecondition(status)) return status;
  if (!status.ok()) link_.data_path().NoteCopying(status);
  if (size == 0) return std::nullopt;
  SortExports(grant.exports);
  grant.unmaps = unmaps_;
  grant.layout = payload.LayoutAt(offset, size);
  return grant;
}

absl::StatusOr<CudaIpcGrant> CudaIpcExporter::Grant(Gpu& gpu, Bytes stage) {
  CudaIpcGrant grant;
  FERRY_RETURN_IF_ERROR(Add(gpu, stage, /*with_virtual=*/false, grant));
  grant.unmaps = unmaps_;
  grant.layout = Layout(stage);
  return grant;
}

absl::Status CudaIpcExporter::Add(Gpu& gpu, Bytes extent, bool with_virtual, CudaIpcGrant& grant) {
  if (!grant.exports.empty()) {  // Views of one allocation usually come in a row.
    const GpuExport& last = grant.exports.back();
    const uint64_t offset = reinterpret_cast<uint64_t>(extent.data()) - last.start;
    if (offset < last.size && extent.size() <= last.size - offset) return absl::OkStatus();
  }
  const std::vector<GpuAllocation> allocations = gpu.AllocationsOf(extent);
  const auto can_export = [&](const GpuAllocation& each) {
    return each.shareable || (with_virtual && each.exports_descriptor &&
                              each.reservation.data() == allocations[0].reservation.data());
  };
  if (allocations.empty()) return GpuMemoryIsGone("");
  if (!std::ranges::all_of(allocations, can_export)) {
    return absl::UnimplementedError(
        "GPU memory that the peer cannot map, such as managed or stream-ordered memory, takes one "
        "more copy within its GPU");
  }
  for (const GpuAllocation& allocation : allocations) {
    auto known = exports_.find(allocation.end());
    if (known == exports_.end() || known->second.key.id != allocation.id) {
      FERRY_ASSIGN_OR_RETURN(const GpuExport key, gpu.Export(allocation));
      std::vector<uint64_t> freed;
      Forget(allocation.range, freed);
      WriteUnmap(freed, nullptr);
      known = exports_.emplace(allocation.end(), Exported{&gpu, key}).first;
      if (!timer_.is_set()) timer_.Set(Now() + kFreedCheckInterval);
    }
    grant.exports.push_back(known->second.key);
  }
  return absl::OkStatus();
}

void CudaIpcExporter::Forget(Bytes extent, std::vector<uint64_t>& ids) {
  if (extent.empty()) return;
  for (auto next = exports_.upper_bound(extent.data());
       next != exports_.end() && next->first - next->second.key.size <= &extent.back();
       next = exports_.erase(next)) {
    ids.push_back(next->second.key.id);
  }
}

void CudaIpcExporter::WriteUnmap(const std::vector<uint64_t>& ids, const UnmapHold& hold) {
  if (ids.empty() || link_.failed()) return;
  ++unmaps_;
  if (hold != nullptr) unanswered_[unmaps_] = hold;
  FrameWriter frame = link_.Write(FrameType::kUnmap, 0);
  frame.Put<uint64_t>(hold != nullptr ? unmaps_ : 0).Put<uint32_t>(ids.size());
  for (const uint64_t id : ids) frame.Put(id);
}

void CudaIpcExporter::Unmap(const std::vector<MutableBytes>& extents, const UnmapHold& hold) {
  std::vector<uint64_t> ids;
  for (const MutableBytes extent : extents) Forget(extent, ids);
  WriteUnmap(ids, hold);
}

void CudaIpcExporter::LookForFreed() {
  std::vector<uint64_t> freed;
  auto next = exports_.upper_bound(checked_until_);
  for (int i = 0; i < kExportsPerCheck && next != exports_.end(); ++i) {
    checked_until_ = next->first;
    const auto& [gpu, key] = next->second;
    const std::optional<GpuAllocation> now = gpu->AllocationAt(next->first - key.size);
    const bool is_freed = !now || now->id != key.id;
    if (is_freed) freed.push_back(key.id);
    next = is_freed ? exports_.erase(next) : std::next(next);
  }
  if (next == exports_.end()) checked_until_ = nullptr;
  WriteUnmap(freed, nullptr);
  if (!exports_.empty()) timer_.Set(Now() + kFreedCheckInterval);
}

void CudaIpcExporter::Close() {
  timer_.Cancel();
  exports_.clear();
  std::exchange(unanswered_, {});
}

}  // namespace tensorferry
