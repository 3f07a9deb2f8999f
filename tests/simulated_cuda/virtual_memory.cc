// Virtual memory: reservations of addresses, physical memory, and mappings of the one to the other.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/simulated_cuda/state.h"

namespace tensorferry::simulated {
namespace {

constexpr size_t kGranularity = 2 << 20;

// A handle is the address of a reference.
using Reference = std::shared_ptr<PhysicalMemory>;

CUmemGenericAllocationHandle NewHandle(Reference memory) {
  return reinterpret_cast<uintptr_t>(new Reference(std::move(memory)));
}

Reference* Of(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<Reference*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

std::map<CUdeviceptr, size_t>& Reservations() {
  static auto* const reservations = new std::map<CUdeviceptr, size_t>;
  return *reservations;
}

}  // namespace

PhysicalMemory::~PhysicalMemory() {
  close(file);
  if (!imported) controls().device_bytes -= static_cast<int64_t>(size);
}

}  // namespace tensorferry::simulated

using namespace tensorferry::simulated;

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* /*wanted*/,
                                       CUmemAllocationGranularity_flags /*flags*/) {
  return *granularity = kGranularity, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  const auto lock = Lock();
  if (size == 0 || size % kGranularity != 0) return CUDA_ERROR_INVALID_VALUE;
  Reservations()[*start = TakeAddress(size)] = size;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  const auto lock = Lock();
  Require(Allocations().lower_bound(start) == Allocations().lower_bound(start + size),
          "the reservation is still mapped");
  return Reservations().erase(start) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* wanted, unsigned long long /*flags*/) {
  if (size % kGranularity != 0) return CUDA_ERROR_INVALID_VALUE;
  const int file = memfd_create("simulated-gpu", MFD_CLOEXEC);
  // The byte after the memory tells an importer its GPU.
  const auto device = static_cast<char>(wanted->location.id);
  Require(pwrite(file, &device, 1, static_cast<off_t>(size)) == 1, "cannot size the memory file");
  controls().device_bytes += static_cast<int64_t>(size);
  const bool exportable = wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  *handle = NewHandle(Reference(new PhysicalMemory{file, size, device, exportable, false}));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return delete Of(handle), CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  const auto lock = Lock();
  const Allocation* found = Find(reinterpret_cast<CUdeviceptr>(address));
  if (found == nullptr || found->kind != Allocation::kVirtual) return CUDA_ERROR_INVALID_VALUE;
  return *handle = NewHandle(found->physical), CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type,
                                      unsigned long long /*flags*/) {
  const PhysicalMemory& memory = **Of(handle);
  if (!memory.exportable || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return *static_cast<int*>(descriptor) = fcntl(memory.file, F_DUPFD_CLOEXEC, 0), CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType /*type*/) {
  const auto file = static_cast<int>(reinterpret_cast<intptr_t>(descriptor));
  struct stat info {};
  char device = 0;
  if (!controls().imports_descriptors || fstat(file, &info) != 0 ||
      pread(file, &device, 1, info.st_size - 1) != 1) {
    return CUDA_ERROR_OPERATING_SYSTEM;
  }
  *handle = NewHandle(
      Reference(new PhysicalMemory{fcntl(file, F_DUPFD_CLOEXEC, 0),
                                   static_cast<size_t>(info.st_size - 1), device, false, true}));
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const auto lock = Lock();
  const Reference& memory = *Of(handle);
  auto reservation = Reservations().upper_bound(start);
  if (reservation == Reservations().begin() || offset != 0 || size != memory->size ||
      Find(start) != nullptr ||
      Allocations().lower_bound(start) != Allocations().lower_bound(start + size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  --reservation;
  if (start + size > reservation->first + reservation->second) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  // Read-only if imported, because a peer never writes a caller's memory.
  void* contents = mmap(nullptr, size, memory->imported ? PROT_READ : PROT_READ | PROT_WRITE,
                        MAP_SHARED, memory->file, 0);
  Require(contents != MAP_FAILED, "mmap failed");
  Allocations()[start] = {.start = start,
                          .size = size,
                          .kind = Allocation::kVirtual,
                          .context = nullptr,
                          .id = NextBufferId(),
                          .contents = static_cast<std::byte*>(contents),
                          .reservation = reservation->first,
                          .reservation_size = reservation->second,
                          .physical = memory};
  if (memory->imported) ++controls().ipc_mappings, ++controls().imports;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access,
                        size_t /*count*/) {
  const auto lock = Lock();
  for (CUdeviceptr at = start; at < start + size; at += Allocations().at(at).size) {
    if (!Allocations().contains(at)) return CUDA_ERROR_INVALID_VALUE;
    Allocation& mapping = Allocations().at(at);
    if (access->location.id != mapping.physical->device && !controls().has_peer_access) {
      return CUDA_ERROR_INVALID_DEVICE;
    }
    mapping.accessible |= 1U << access->location.id;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  auto lock = Lock();
  DrainContext(lock);
  const auto mapping = Allocations().extract(start);
  Require(!mapping.empty() && mapping.mapped().size == size, "the range is not one mapping");
  munmap(mapping.mapped().contents, size);
  if (mapping.mapped().physical->imported) --controls().ipc_mappings;
  return CUDA_SUCCESS;
}
