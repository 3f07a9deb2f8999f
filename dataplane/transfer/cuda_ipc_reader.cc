#include "dataplane/transfer/cuda_ipc_reader.h"

#include <algorithm>
#include <set>

#include "base/status.h"
#include "dataplane/link/link.h"

namespace tensorferry {
namespace {

// Mapping also fails for passing reasons, such as an exporter whose driver is held up.
constexpr Nanos kRetryVirtualAfter = std::chrono::seconds(10);

}  // namespace

bool CudaIpcReader::Accepts(const Payload& destination, LinkPath& path) {
  return destination.any_gpu() != nullptr && path.gpu_mechanism() == ReadMechanism::kCudaIpc;
}

absl::StatusOr<RemoteReader::Started> CudaIpcReader::Read(const RemoteBytes& from,
                                                          DestinationWriter& writer,
                                                          uint64_t offset, const GrantHold& grant) {
  if (writer.destination().any_gpu() == nullptr) return Started{};
  std::optional<CudaIpcGrant> parsed = CudaIpcGrant::Parse(from.description);
  if (!parsed || parsed->exports.empty() || parsed->layout.size() != from.size) {
    return absl::DataLossError("the CUDA IPC key is damaged");
  }
  return Continue(std::make_shared<Reading>(Reading{*std::move(parsed), offset, grant}), writer);
}

absl::StatusOr<RemoteReader::Started> CudaIpcReader::Continue(
    const std::shared_ptr<Reading>& reading, DestinationWriter& writer) {
  const Payload& destination = writer.destination();
  const uint64_t size = reading->grant.layout.size();
  while (reading->done < size) {
    const uint64_t offset = reading->offset + reading->done;
    Gpu* target = destination.GpuAt(offset);
    Gpu& gpu = target != nullptr ? *target : *destination.any_gpu();
    Imports& imports = reading->imports[&gpu];
    if (imports.empty()) imports = FindImports(gpu, reading->grant);
    if (imports.empty()) return Import(gpu, reading, writer), Started{size};

    const uint64_t left = size - reading->done;
    const uint64_t length = destination.StretchAt(
        offset, target != nullptr ? left : std::min<uint64_t>(left, Gpu::kStageSize));
    std::optional<Layout> source = reading->grant.Relocate({reading->done, length}, imports);
    if (!source) return absl::DataLossError("the range is outside the exported allocation");
    FERRY_RETURN_IF_ERROR(destination.CheckMemory(offset, length));
    reading->done += length;
    if (target != nullptr) {
      writer.CopyToGpu(gpu, offset, *std::move(source), reading);
      continue;
    }
    // A host tensor in a group of GPU tensors. Its pieces take turns, to need only one buffer.
    writer.CopyToHost(gpu, offset, *std::move(source), reading,
                      [this, reading, &writer]()
                          REQUIRES_ENGINE { return Continue(reading, writer); });
    break;
  }
  return Started{size};
}

CudaIpcReader::Imports CudaIpcReader::FindImports(Gpu& gpu, const CudaIpcGrant& grant) const {
  Imports found;
  std::map<uint64_t, int64_t> distances;  // By reservation.
  for (const GpuExport& exported : grant.exports) {
    const auto by_gpu = imports_.find(exported.id);
    if (by_gpu == imports_.end() || !by_gpu->second.contains(&gpu)) return {};
    const int64_t distance = found.emplace_back(by_gpu->second.at(&gpu)).distance;
    if (exported.reservation_size != 0 &&
        distances.try_emplace(exported.reservation_start, distance).first->second != distance) {
      return {};
    }
  }
  return found;
}

void CudaIpcReader::Import(Gpu& gpu, const std::shared_ptr<Reading>& reading,
                           DestinationWriter& writer) {
  // The task gets no share of the reading, whose grant must end under the engine lock.
  const auto imports = std::make_shared<Imports>();
  const auto import = [&gpu, exports = reading->grant.exports, imports]() -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(*imports, gpu.Import(exports));
    return absl::OkStatus();
  };
  const auto go_on = [this, &gpu, reading, &writer, imports](const absl::Status& status)
                         REQUIRES_ENGINE -> absl::StatusOr<Started> {
    if (!status.ok()) return Refuse(status);
    // An unmap that was written after the grant may have named these.
    for (size_t i = 0; i < imports->size() && reading->grant.unmaps >= unmaps_; ++i) {
      imports_[reading->grant.exports[i].id][&gpu] = (*imports)[i];
    }
    reading->imports[&gpu] = std::move(*imports);
    return Continue(reading, writer);
  };
  writer.ContinueAfter(gpu.Post(import), go_on);
}

RemoteReader::Started CudaIpcReader::Refuse(const absl::Status& cause) {
  if (absl::IsAlreadyExists(cause)) {
    return {0,
            "GPU memory that the peer freed and allocated again is staged while this GPU is busy"};
  }
  if (absl::IsUnimplemented(cause)) {
    maps_virtual_from_ = Now() + kRetryVirtualAfter;
    link_.data_path().NoteCopying(WithContext("the peer's virtual GPU memory", cause));
    return {.at_once = true};
  }
  link_.data_path().NoteStaging(WithContext("CUDA IPC cannot map the peer's memory", cause));
  return {};
}

bool CudaIpcReader::OnUnmap(FrameReader& frame) {
  ++unmaps_;
  const auto number = frame.Get<uint64_t>();
  std::set<Gpu*> gpus;
  for (auto count = frame.Get<uint32_t>(); count > 0 && frame.ok(); --count) {
    const auto unmapped = imports_.extract(frame.Get<uint64_t>());
    if (unmapped.empty()) continue;
    for (const auto& [gpu, import] : unmapped.mapped()) gpus.insert(gpu);
  }
  if (number == 0) return frame.ok();
  const auto answer = std::make_shared<Guard<struct UnmappedTag>>(
      [link = link_.shared_from_this(), number]() REQUIRES_ENGINE {
        if (!link->failed()) link->Write(FrameType::kUnmapped, 0).Put(number);
      });
  for (Gpu* gpu : gpus) {
    AfterCopy(link_.engine(), gpu->AfterCleanup(), [answer](const absl::Status&) {});
  }
  return frame.ok();
}

}  // namespace tensorferry
