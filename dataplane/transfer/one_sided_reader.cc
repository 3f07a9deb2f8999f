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
  const uint64_t in_place = ReadInPlace(from, writer, offset, grant);
  if (in_place > 0 || writer.destination().GpuAt(offset) == nullptr) return Started{in_place};
  const bool direct = writer.path().gpu_mechanism() == ReadMechanism::kTransport;
  const uint64_t size = writer.destination().StretchAt(
      offset, std::min<uint64_t>(from.size, Gpu::kStageSize), direct ? kMinDirectRun : UINT64_MAX);
  return ReadThroughStage(
      {from.address, size, from.key},
      direct && size >= kMinDirectRun ? Gpu::Place::kOnGpu : Gpu::Place::kPinnedHost, writer,
      offset, grant);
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
      gpu != nullptr ? writer.regions().OnGpuAt(*registrar(), *gpu, to)
                     : writer.regions().At(*registrar(), to);
  if (!region.ok()) {
    writer.path().NoteCopying(region.status());
    return 0;
  }
  to = (*region)->Clip(to);
  if (too_short()) return 0;
  Get(from, to, *std::move(region), writer.BeginRead(grant));
  return to.size();
}

absl::StatusOr<RemoteReader::Started> OneSidedReader::ReadThroughStage(const RemoteBytes& from,
                                                                       Gpu::Place place,
                                                                       DestinationWriter& writer,
                                                                       uint64_t offset,
                                                                       const GrantHold& grant) {
  const bool on_gpu = place == Gpu::Place::kOnGpu;
  if (!on_gpu) FERRY_RETURN_IF_ERROR(writer.path().CheckMayStage());
  Gpu& gpu = *writer.destination().GpuAt(offset);
  const auto read = [this, address = from.address, key = std::string(from.key), on_gpu, &gpu,
                     &writer, offset, grant](const GpuBuffer& stage)
                        REQUIRES_ENGINE -> absl::StatusOr<Started> {
    const RemoteBytes source{address, stage.bytes.size(), key};
    absl::StatusOr<std::shared_ptr<MemoryRegion>> region =
        on_gpu ? RegisterStage(*registrar(), gpu, stage.bytes) : registrar()->Register(stage.bytes);
    if (region.ok()) {
      Get(source, stage.bytes, *std::move(region), writer.BeginRead(grant, &gpu, offset, stage));
      return Started{source.size};
    }
    if (!on_gpu) return writer.path().NoteCopying(region.status()), Started{};
    writer.path().NoteStaging(region.status());
    return ReadThroughStage(source, Gpu::Place::kPinnedHost, writer, offset, grant);
  };
  return writer.WithStaging(gpu, from.size, place, read);
}

}  // namespace tensorferry
