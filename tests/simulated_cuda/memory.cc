// Allocations, and sharing them between processes.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string>
#include <utility>

#include "tests/simulated_cuda/state.h"

namespace tensorferry::simulated {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kArena = size_t{256} << 30;

size_t InPages(size_t size) { return (size + kPage - 1) / kPage * kPage; }

std::byte* Map(size_t size, int protection, int flags, int fd = -1, size_t offset = 0) {
  void* memory =
      mmap(nullptr, size, protection, flags | MAP_NORESERVE, fd, static_cast<off_t>(offset));
  Require(memory != MAP_FAILED, "mmap failed");
  return static_cast<std::byte*>(memory);
}

// Device addresses come from a range that cannot be touched. The bytes are in a file, whose pages
// are never used twice: whoever keeps a freed allocation's pages sees none of its successor's.
struct Memory {
  Memory() {
    Require(ftruncate(file, kArena) == 0, "cannot size the memory file");
    pages = Map(kArena, PROT_READ | PROT_WRITE, MAP_SHARED, file);
  }

  CUdeviceptr TakeAddress(size_t size) {
    if (const auto freed = free_addresses.extract(size)) return freed.mapped();
    return std::exchange(next_address, next_address + size);
  }

  const int file = memfd_create("simulated-gpu", MFD_CLOEXEC);
  std::byte* pages = nullptr;
  size_t pages_used = 0;
  // Clear of the host's blocks of 2 MiB, as real device addresses are.
  CUdeviceptr next_address =
      reinterpret_cast<CUdeviceptr>(Map(kArena, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS)) +
      (2 << 20);
  std::multimap<size_t, CUdeviceptr> free_addresses;
  std::map<CUdeviceptr, Allocation> allocations;
  uint64_t last_id = 0;
};

Memory& memory() {
  static auto* const memory = new Memory;
  return *memory;
}

struct IpcHandle {
  int process;
  int file;
  size_t offset;
  size_t size;
  CUdeviceptr start;
};

CUresult BeginAllocating(Held& lock) {
  if (controls().allocating_waits) DrainContext(lock);
  return CheckUnsafeCall();
}

CUresult Allocate(CUdeviceptr* address, size_t size, Allocation::Kind kind) {
  auto lock = Lock();
  if (const CUresult result = BeginAllocating(lock)) return result;
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (size > static_cast<size_t>(controls().capacity) ||
      controls().device_bytes + static_cast<int64_t>(size) > controls().capacity) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  Memory& all = memory();
  *address = all.TakeAddress(InPages(size));
  const uint64_t id = controls().repeats_buffer_ids ? *address : ++all.last_id;
  all.allocations[*address] = {*address, size, kind, Current(), id, all.pages + all.pages_used};
  all.pages_used += InPages(size);
  controls().device_bytes += static_cast<int64_t>(size);
  return CUDA_SUCCESS;
}

// As on hardware, giving memory back waits for the whole device.
Allocation Remove(CUdeviceptr address) {
  auto lock = Lock();
  CheckUnsafeCall();
  DrainContext(lock);
  const auto found = memory().allocations.extract(address);
  Require(!found.empty(), "the address is not the start of an allocation");
  if (found.mapped().kind != Allocation::kPinned) {
    memory().free_addresses.emplace(InPages(found.mapped().size), address);
  }
  return found.mapped();
}

void Pin(void* address, size_t size) {
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  memory().allocations[start] = {start,
                                 size,
                                 Allocation::kPinned,
                                 Current(),
                                 ++memory().last_id,
                                 static_cast<std::byte*>(address)};
  controls().pinned_bytes += static_cast<int64_t>(size);
}

// Returns its size.
size_t Unpin(void* address) {
  const size_t size = Remove(reinterpret_cast<CUdeviceptr>(address)).size;
  controls().pinned_bytes -= static_cast<int64_t>(size);
  return size;
}

bool Describe(const Allocation* found, CUpointer_attribute attribute, void* value) {
  const Allocation allocation = found != nullptr ? *found : Allocation{};
  const bool is_virtual = allocation.kind == Allocation::kVirtual;
  const auto put = [value](auto result) {
    return std::memcpy(value, &result, sizeof(result)), true;
  };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (found == nullptr) return put(0U);
      return put(found->kind == Allocation::kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return put(reinterpret_cast<uintptr_t>(
          allocation.kind == Allocation::kStreamOrdered ? nullptr : allocation.context));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      if (is_virtual) return put(found->physical->device);
      return put(found != nullptr ? found->context->device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(false);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return put(found != nullptr && found->kind == Allocation::kDevice);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return put(is_virtual && found->physical->exportable
                     ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                     : CU_MEM_HANDLE_TYPE_NONE);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return put(uintptr_t{allocation.kind == Allocation::kStreamOrdered ? 1U : 0U});
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put(is_virtual ? allocation.reservation : allocation.start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put(is_virtual ? allocation.reservation_size : allocation.size);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put(allocation.id);
    default:
      return false;
  }
}

}  // namespace

std::map<CUdeviceptr, Allocation>& Allocations() { return memory().allocations; }
CUdeviceptr TakeAddress(size_t size) { return memory().TakeAddress(size); }
uint64_t NextBufferId() { return ++memory().last_id; }

bool Reaches(CUcontext context, const Allocation& allocation) {
  if (allocation.kind == Allocation::kVirtual)
    return (allocation.accessible >> context->device & 1) != 0;
  return allocation.kind == Allocation::kPinned || allocation.context == context ||
         (allocation.kind == Allocation::kDevice && context->reaches_other);
}

const Allocation* Find(CUdeviceptr address) {
  auto after = memory().allocations.upper_bound(address);
  if (after == memory().allocations.begin()) return nullptr;
  const Allocation& allocation = (--after)->second;
  return address - allocation.start < allocation.size ? &allocation : nullptr;
}

std::byte* Contents(CUdeviceptr address, size_t size) {
  const Allocation* allocation = Find(address);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (allocation == nullptr) return reinterpret_cast<std::byte*>(address);
  Require(address - allocation->start + size <= allocation->size,
          "the range leaves its allocation");
  return allocation->contents + (address - allocation->start);
}

}  // namespace tensorferry::simulated

using namespace tensorferry::simulated;

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return Allocate(address, size, Allocation::kDevice);
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream /*stream*/) {
  return Allocate(address, size, Allocation::kStreamOrdered);
}

CUresult cuMemFree(CUdeviceptr address) {
  const Allocation freed = Remove(address);
  Require(freed.kind <= Allocation::kStreamOrdered, "cuMemFree is for memory from cuMemAlloc");
  controls().device_bytes -= static_cast<int64_t>(freed.size);
  fallocate(memory().file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            freed.contents - memory().pages, static_cast<off_t>(InPages(freed.size)));
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned /*flags*/) {
  auto lock = Lock();
  if (const CUresult result = BeginAllocating(lock)) return result;
  *address = Map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
  Pin(*address, size);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  munmap(address, Unpin(address));
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* address, size_t size, unsigned flags) {
  // UCX asks without this flag, and does without.
  if (!controls().registers_host_memory || (flags & CU_MEMHOSTREGISTER_DEVICEMAP) == 0)
    return CUDA_ERROR_NOT_SUPPORTED;
  auto lock = Lock();
  if (const CUresult result = BeginAllocating(lock)) return result;
  if (Find(reinterpret_cast<CUdeviceptr>(address)) != nullptr)
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  Pin(address, size);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* address) {
  Unpin(address);
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* on_device, void* address, unsigned /*flags*/) {
  const auto lock = LockForQuery();
  const Allocation* found = Find(reinterpret_cast<CUdeviceptr>(address));
  if (found == nullptr || found->kind != Allocation::kPinned) return CUDA_ERROR_INVALID_VALUE;
  *on_device = reinterpret_cast<CUdeviceptr>(address);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  const auto lock = LockForQuery();
  const Allocation* allocation = Find(address);
  if (allocation == nullptr) return CUDA_ERROR_NOT_FOUND;
  if (start != nullptr) *start = allocation->start;
  if (size != nullptr) *size = allocation->size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const auto lock = LockForQuery();
  const Allocation* allocation = Find(address);
  return allocation != nullptr && Describe(allocation, attribute, value) ? CUDA_SUCCESS
                                                                         : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  const auto lock = LockForQuery();
  for (unsigned i = 0; i < count; ++i) {
    if (!Describe(Find(address), attributes[i], values[i])) return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void* /*value*/, CUpointer_attribute /*attribute*/,
                               CUdeviceptr /*address*/) {
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  const auto lock = LockForQuery();
  const Allocation* own = Find(address);
  if (own == nullptr || own->kind != Allocation::kDevice) return CUDA_ERROR_INVALID_VALUE;
  Require(own->context == Current(), "the memory is not of the current context");
  const IpcHandle ours{getpid(), memory().file, static_cast<size_t>(own->contents - memory().pages),
                       own->size, own->start};
  *handle = {};
  std::memcpy(handle, &ours, sizeof(ours));
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned /*flags*/) {
  IpcHandle theirs{};
  std::memcpy(&theirs, &handle, sizeof(theirs));
  if (theirs.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  if (controls().refuses_ipc) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  auto lock = Lock();
  if (const CUresult result = BeginAllocating(lock)) return result;
  Memory& all = memory();
  for (const auto& [start, open] : all.allocations) {
    if (open.exporter == theirs.process && open.exported_at == theirs.start &&
        open.context == Current()) {
      return CUDA_ERROR_ALREADY_MAPPED;
    }
  }
  const std::string path =
      "/proc/" + std::to_string(theirs.process) + "/fd/" + std::to_string(theirs.file);
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
  // Read-only, because a peer never writes a caller's memory.
  std::byte* contents = Map(theirs.size, PROT_READ, MAP_SHARED, file, theirs.offset);
  close(file);
  *address = all.TakeAddress(InPages(theirs.size));
  all.allocations[*address] = {*address,      theirs.size, Allocation::kImported, Current(),
                               ++all.last_id, contents,    theirs.process,        theirs.start};
  ++controls().ipc_mappings;
  ++controls().imports;
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  const Allocation closed = Remove(address);
  Require(closed.kind == Allocation::kImported && closed.context == Current(),
          "the current context has not imported that memory");
  munmap(closed.contents, closed.size);
  --controls().ipc_mappings;
  return CUDA_SUCCESS;
}
