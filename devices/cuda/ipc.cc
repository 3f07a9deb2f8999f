#include "devices/cuda/ipc.h"

#include <bit>

#include "absl/cleanup/cleanup.h"

#include "devices/cuda/descriptor_server.h"

namespace tensorferry {
namespace {

uint64_t ThisProcess() {
  static const uint64_t kId = RandomId();
  return kId;
}

int64_t DistanceTo(const void* ours, const GpuExport& exported) {
  return static_cast<int64_t>(DevicePointer(ours) - exported.start);
}

// Release the result with cuMemRelease.
absl::StatusOr<CUmemGenericAllocationHandle> HandleOf(const GpuExport& exported) {
  CUmemGenericAllocationHandle handle = 0;
  if (exported.process == ThisProcess()) {
    FERRY_RETURN_IF_ERROR(
        FERRY_CUDA(cuMemRetainAllocationHandle, &handle, HostPointer(exported.start)));
    return handle;
  }
  FERRY_ASSIGN_OR_RETURN(const FileDescriptor descriptor, RequestDescriptor(exported));
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuMemImportFromShareableHandle, &handle,
                                   HostPointer(descriptor.get()),
                                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  return handle;
}

}  // namespace

// Our addresses for one reservation of an exporter, in which each of its allocations has the same
// place as there. Its mappings share it, until they have been unmapped.
class CudaIpc::Reservation {
 public:
  struct Mapping {
    uint64_t id;
    uint64_t size;
    std::weak_ptr<void> owner;
    std::weak_ptr<void> until_unmapped;
  };

  Reservation(PrimaryContext& context, CUdeviceptr start, size_t size)
      : start(start), size(size), context_(context) {}
  ~Reservation() {
    const CudaScope scope(context_.get());
    Cuda().cuMemAddressFree(start, size);
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

  // False if something else is mapped in its place, or it is being unmapped.
  bool HasRoomFor(const GpuExport& exported) const {
    if (exported.reservation_size != size) return false;
    for (auto next =
             std::make_reverse_iterator(mappings.lower_bound(exported.start + exported.size));
         next != mappings.rend(); ++next) {
      const auto& [address, mapping] = *next;
      if (mapping.until_unmapped.expired()) continue;
      return address + mapping.size <= exported.start ||
             (mapping.id == exported.id && !mapping.owner.expired());
    }
    return true;
  }

  const CUdeviceptr start;
  const size_t size;
  std::map<uint64_t, Mapping> mappings;  // By the exporter's address.

 private:
  PrimaryContext& context_;
};

absl::StatusOr<GpuExport> CudaIpc::Export(const GpuAllocation& allocation) {
  GpuExport exported{};
  exported.process = ThisProcess();
  exported.id = allocation.id;
  exported.start = DevicePointer(allocation.range.data());
  exported.size = allocation.range.size();
  if (!allocation.shareable) {
    exported.reservation_start = DevicePointer(allocation.reservation.data());
    exported.reservation_size = allocation.reservation.size();
    FERRY_RETURN_IF_ERROR(OfferDescriptor(exported));
    return exported;
  }
  const CudaScope scope(context_.get());
  FERRY_RETURN_IF_ERROR(scope.status());
  CUipcMemHandle handle{};
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuIpcGetMemHandle, &handle, exported.start));
  exported.handle = std::bit_cast<decltype(exported.handle)>(handle);
  return exported;
}

absl::StatusOr<std::vector<GpuImport>> CudaIpc::Import(std::span<const GpuExport> exports) {
  const CudaScope scope(context_.get());
  FERRY_RETURN_IF_ERROR(scope.status());
  const MutexLock lock(mutex_);
  std::erase_if(opened_, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(reservations_, [](const auto& entry) { return entry.second.expired(); });
  // Unmapping what is in the way would wait for the GPU, so these get new addresses instead.
  for (const GpuExport& exported : exports) {
    const auto found = reservations_.find({exported.process, exported.reservation_start});
    if (found == reservations_.end()) continue;
    const std::shared_ptr<Reservation> reservation = found->second.lock();
    if (reservation == nullptr || !reservation->HasRoomFor(exported)) reservations_.erase(found);
  }
  std::vector<GpuImport> imports;
  for (const GpuExport& exported : exports) {
    absl::StatusOr<GpuImport> import = ImportOne(exported);
    if (!import.ok() && exported.reservation_size != 0) {
      return absl::UnimplementedError(import.status().message());
    }
    FERRY_ASSIGN_OR_RETURN(imports.emplace_back(), std::move(import));
  }
  return imports;
}

absl::StatusOr<GpuImport> CudaIpc::ImportOne(const GpuExport& exported) {
  const bool is_virtual = exported.reservation_size != 0;
  if (exported.process == ThisProcess()) {  // The driver opens only another process's handles.
    const std::optional<GpuAllocation> own = CudaAllocationAt(HostPointer(exported.start));
    if (!own || own->id != exported.id) return absl::NotFoundError("it has been freed");
    // Peer access does not cover virtual memory, and its owner's mapping is not ours to change.
    if (is_virtual && own->gpu != gpu_) return Map(exported);
    FERRY_RETURN_IF_ERROR(EnablePeerAccess(context_, own->gpu));
    return GpuImport{};
  }
  if (is_virtual) return Map(exported);
  std::weak_ptr<void>& known = opened_[{exported.process, exported.id}];
  if (const MemoryOwner owner = known.lock()) {
    return GpuImport{DistanceTo(owner.get(), exported), owner};
  }
  FERRY_ASSIGN_OR_RETURN(GpuImport import, Open(exported));
  known = import.owner;
  return import;
}

absl::StatusOr<GpuImport> CudaIpc::Open(const GpuExport& exported) {
  CUdeviceptr start = 0;
  const CUresult result = Cuda().cuIpcOpenMemHandle(
      &start, std::bit_cast<CUipcMemHandle>(exported.handle), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  if (result == CUDA_ERROR_ALREADY_MAPPED) {
    return absl::AlreadyExistsError("what the peer had at that address before is still mapped");
  }
  FERRY_RETURN_IF_ERROR(CudaStatus("cuIpcOpenMemHandle", result));
  return GpuImport{DistanceTo(HostPointer(start), exported),
                   UnmapLater(start, [start] { Cuda().cuIpcCloseMemHandle(start); })};
}

absl::StatusOr<GpuImport> CudaIpc::Map(const GpuExport& exported) {
  const uint64_t offset = exported.start - exported.reservation_start;
  const size_t size = exported.size;
  if (offset > exported.reservation_size || size > exported.reservation_size - offset) {
    return absl::DataLossError("the allocation lies outside its reservation");
  }
  std::weak_ptr<Reservation>& known = reservations_[{exported.process, exported.reservation_start}];
  std::shared_ptr<Reservation> reservation = known.lock();
  if (reservation == nullptr) {
    CUdeviceptr start = 0;
    FERRY_RETURN_IF_ERROR(
        FERRY_CUDA(cuMemAddressReserve, &start, exported.reservation_size, 0, 0, 0));
    known = reservation = std::make_shared<Reservation>(context_, start, exported.reservation_size);
  }
  const CUdeviceptr start = reservation->start + offset;
  Reservation::Mapping& mapping = reservation->mappings[exported.start];
  MemoryOwner owner = mapping.id == exported.id ? mapping.owner.lock() : nullptr;
  if (owner != nullptr) return GpuImport{DistanceTo(owner.get(), exported), owner};

  FERRY_ASSIGN_OR_RETURN(const CUmemGenericAllocationHandle handle, HandleOf(exported));
  const absl::Cleanup release = [handle] { Cuda().cuMemRelease(handle); };  // The mapping keeps it.
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuMemMap, start, size, 0, handle, 0));
  const auto mapped = std::make_shared<std::shared_ptr<Reservation>>(reservation);
  owner = UnmapLater(start, [start, size, mapped] { Cuda().cuMemUnmap(start, size); });
  mapping = {exported.id, size, owner, mapped};
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = gpu_;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuMemSetAccess, start, size, &access, 1));
  return GpuImport{DistanceTo(owner.get(), exported), owner};
}

MemoryOwner CudaIpc::UnmapLater(CUdeviceptr start, std::function<void()> unmap) {
  return {HostPointer(start), [this, unmap = std::move(unmap)](void*) mutable {
            cleanup_.Free(std::exchange(unmap, nullptr));
          }};
}

}  // namespace tensorferry
