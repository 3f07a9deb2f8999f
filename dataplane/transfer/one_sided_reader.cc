#include "dataplane/transfer/one_sided_reader.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/transfer/destination_writer.h"
#include "dataplane/transport/link_path.h"

namespace tensorferry {

bool OneSidedReader::Accepts(const Payload& destination, LinkPath& path) {
  if (!destination.HasHostRunsShorterThan(kMinDirectRun)) return true;
  path.NoteCopying(absl::UnimplementedError("a destination is strided in runs under 32 KiB"));
  return false;
}

absl::StatusOr<RemoteReader::Started> OneSidedReader::Read(const RemoteBytes& from,
                                                           DestinationWriter& writer,
                                                           uint64_t offset,
                                                           const GrantHold& grant) {
  uint64_t size = ReadInPlace(from, writer, offset, grant);
  if (size == 0 && writer.destination().GpuAt(offset) != nullptr) {
    FERRY_ASSIGN_OR_RETURN(size, ReadThroughStage(from, writer, offset, grant));
  }
  return Started{size};
}

uint64_t OneSidedReader::ReadInPlace(const RemoteBytes& from, DestinationWriter& writer,
                                     uint64_t offset, const GrantHold& grant) {
  Gpu* gpu = writer.destination().GpuAt(offset);
  MutableBytes to = writer.destination().RunAt(offset);
  to = to.first(std::min<uint64_t>(to.size(), from.size));
  // UCX would put a short read into GPU memory with a blocking copy of its own.
  const auto too_short = [&] { return gpu != nullptr && to.size() < kMinDirectRun; };
  if (too_short() || (gpu != nullptr && writer.path().gpu_mechanism() != ReadMechanism::kTransport))
    return 0;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> region =
      gpu != nullptr ? writer.regions().OnGpuAt(registrar(), *gpu, to)
                     : writer.regions().At(registrar(), to);
  if (!region.ok()) {
    writer.path().NoteCopying(region.status());
    return 0;
  }
  to = (*region)->Clip(to);
  if (too_short()) return 0;
  Get(from, to, *std::move(region), writer.BeginRead(grant));
  return to.size();
}

absl::StatusOr<uint64_t> OneSidedReader::ReadThroughStage(const RemoteBytes& from,
                                                          DestinationWriter& writer,
                                                          uint64_t offset, const GrantHold& grant) {
  LinkPath& path = writer.path();
  Gpu& gpu = *writer.destination().GpuAt(offset);
  const bool direct = path.gpu_mechanism() == ReadMechanism::kTransport;
  const uint64_t size = writer.destination().StretchAt(
      offset, std::min<uint64_t>(from.size, Gpu::kStageSize), direct ? kMinDirectRun : UINT64_MAX);
  GpuBuffer stage;
  absl::StatusOr<std::shared_ptr<MemoryRegion>> region;
  if (direct && size >= kMinDirectRun) {
    FERRY_ASSIGN_OR_RETURN(stage, gpu.AllocateStaging(size, Gpu::Place::kOnGpu));
    region = RegisterStage(registrar(), gpu, stage.bytes);
    if (!region.ok()) path.NoteStaging(region.status());
  }
  if (!region.ok()) {
    FERRY_RETURN_IF_ERROR(path.CheckMayStage());
    FERRY_ASSIGN_OR_RETURN(stage, gpu.AllocateStaging(size, Gpu::Place::kPinnedHost));
    region = registrar().Register(stage.bytes);
  }
  if (!region.ok()) {
    path.NoteCopying(region.status());
    return 0;
  }
  Get(from, stage.bytes, *std::move(region), writer.BeginRead(grant, &gpu, offset, stage));
  return size;
}

}  // namespace tensorferry
