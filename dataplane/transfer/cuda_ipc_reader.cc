#include "dataplane/transfer/cuda_ipc_reader.h"

#include <algorithm>

#include "base/status.h"
#include "dataplane/transfer/destination_writer.h"
#include "dataplane/transport/link_path.h"

namespace tensorferry {
namespace {

class CudaIpcReader : public RemoteReader, private MemoryRegistrar {
 public:
  MemoryRegistrar& registrar() override { return *this; }

  bool Accepts(const Payload& destination, LinkPath& path) override {
    return destination.any_gpu() != nullptr && path.gpu_mechanism() == ReadMechanism::kCudaIpc;
  }

  absl::StatusOr<Started> Read(const RemoteBytes& from, DestinationWriter& writer, uint64_t offset,
                               const GrantHold& grant) override REQUIRES_ENGINE {
    const Payload& destination = writer.destination();
    Gpu* target = destination.GpuAt(offset);
    Gpu* gpu = target != nullptr ? target : destination.any_gpu();
    if (gpu == nullptr) return Started{};
    const bool one_run = target != nullptr && destination.RunAt(offset).size() >= from.size;
    const uint64_t size =
        one_run ? from.size
                : destination.StretchAt(offset, std::min<uint64_t>(from.size, Gpu::kStageSize));
    const absl::StatusOr<GpuBuffer> mapped = gpu->Import(from.key, from.address, size);
    if (absl::IsAlreadyExists(mapped.status())) {
      return Started{
          0, "GPU memory that the peer freed and allocated again is staged while this GPU is busy"};
    }
    if (!mapped.ok()) {
      writer.path().NoteStaging(
          WithContext("CUDA IPC cannot map the peer's memory", mapped.status()));
      return Started{};
    }
    if (target != nullptr) {
      FERRY_RETURN_IF_ERROR(writer.CopyToGpu(*gpu, offset, *mapped, grant));
      return Started{size};
    }

    // A host tensor in a group of GPU tensors.
    FERRY_ASSIGN_OR_RETURN(GpuBuffer stage, gpu->AllocateStaging(size, Gpu::Place::kPinnedHost));
    const TensorView view(mapped->bytes.data(), DType::kUInt8, {static_cast<int64_t>(size)});
    FERRY_ASSIGN_OR_RETURN(const StridedBytes source, StridedBytes::From(view, Access::kRead));
    const Slice slice{&source, 0, size};
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<GpuEvent> copy,
                           gpu->Pack({&slice, 1}, stage.bytes.data()));
    writer.CopyToHostAfter(std::move(copy), offset, std::move(stage),
                           std::make_shared<GrantGuard>([grant, mapping = mapped->owner] {}));
    return Started{size};
  }

 private:
  absl::StatusOr<std::shared_ptr<MemoryRegion>> Register(MutableBytes /*wanted*/) override {
    return absl::UnimplementedError("CUDA IPC is for GPU memory");
  }

  absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterOnGpu(Gpu& gpu,
                                                              const GpuAllocation& allocation,
                                                              MutableBytes /*wanted*/) override {
    auto region = std::make_shared<MemoryRegion>();
    region->range = allocation.range;
    FERRY_ASSIGN_OR_RETURN(region->key, gpu.Export(allocation));
    return region;
  }

  size_t max_region_size() const override { return SIZE_MAX; }
};

}  // namespace

RemoteReader& GetCudaIpcReader() {
  static auto* const reader = new CudaIpcReader;
  return *reader;
}

}  // namespace tensorferry
