#include "devices/cuda/ipc.h"

#include <cstring>

#include "devices/cuda/deferred_cleanup.h"

namespace tensorferry {
namespace {

// Mapping is slow, but a mapping keeps memory that its owner has freed from being used again.
constexpr Nanos kKeepMapped = std::chrono::seconds(2);

uint64_t ThisProcess() {
  static const uint64_t kId = RandomId();
  return kId;
}

}  // namespace

absl::StatusOr<std::string> CudaIpc::Export(const GpuAllocation& allocation) {
  const CudaScope scope(context_.get());
  FERRY_RETURN_IF_ERROR(scope.status());
  const CUdeviceptr start = DevicePointer(allocation.range.data());
  Key key{{ThisProcess(), start, allocation.range.size(), allocation.id}, {}};
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(cuIpcGetMemHandle, &key.handle, start));
  return std::string(reinterpret_cast<const char*>(&key), sizeof(key));
}

absl::StatusOr<GpuBuffer> CudaIpc::Import(std::string_view key_bytes, uint64_t address,
                                          uint64_t size) {
  Key key{};
  if (key_bytes.size() != sizeof(key)) return absl::DataLossError("the CUDA IPC key is damaged");
  std::memcpy(&key, key_bytes.data(), sizeof(key));
  const uint64_t offset = address - key.name.start;
  if (offset > key.name.size || size > key.name.size - offset) {
    return absl::DataLossError("the range is outside the exported allocation");
  }
  if (key.name.process == ThisProcess()) {  // The driver maps only another process's memory.
    const std::optional<GpuAllocation> own = CudaAllocationAt(HostPointer(address));
    if (!own || own->id != key.name.buffer_id) return absl::NotFoundError("it has been freed");
    return GpuBuffer{{HostPointer(address), size}, nullptr};
  }
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<CUdeviceptr> start, Map(key));
  return GpuBuffer{{HostPointer(*start + offset), size}, start};
}

absl::StatusOr<std::shared_ptr<CUdeviceptr>> CudaIpc::Map(const Key& key) {
  const auto find = [&]() -> std::shared_ptr<CUdeviceptr> {
    const MutexLock lock(mutex_);
    const auto found = mappings_.find(key.name);
    if (found == mappings_.end()) return nullptr;
    found->second.last_used = Now();
    return found->second.start;
  };
  if (auto known = find()) return known;
  const MutexLock one_at_a_time(open_mutex_);
  if (auto known = find()) return known;

  const CudaScope scope(context_.get());
  FERRY_RETURN_IF_ERROR(scope.status());
  auto start = std::make_shared<CUdeviceptr>();
  const CUresult result =
      Cuda().cuIpcOpenMemHandle(start.get(), key.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  const MutexLock lock(mutex_);
  if (result == CUDA_ERROR_ALREADY_MAPPED) {
    for (auto& [name, mapping] : mappings_) {
      if (name.process == key.name.process) mapping.last_used = Instant();
    }
    return absl::AlreadyExistsError("what the peer had at that address before is still mapped");
  }
  FERRY_RETURN_IF_ERROR(CudaStatus("cuIpcOpenMemHandle", result));
  mappings_[key.name] = {start, Now()};
  if (!std::exchange(cleanup_scheduled_, true)) DeferCleanup([this] { return CloseIdle(); });
  return start;
}

bool CudaIpc::CloseIdle() {
  std::vector<CUdeviceptr> idle;
  MutexLock lock(mutex_);
  std::erase_if(mappings_, [&, stale = Now() - kKeepMapped](const auto& entry) {
    if (entry.second.start.use_count() > 1 || entry.second.last_used > stale) return false;
    idle.push_back(*entry.second.start);
    return true;
  });
  if (mappings_.empty() && idle.empty()) return cleanup_scheduled_ = false, true;
  lock.Unlock();  // Closing may wait for the GPU.
  for (CUdeviceptr start : idle) {
    const CudaScope scope(context_.get());
    Cuda().cuIpcCloseMemHandle(start);
  }
  return false;
}

}  // namespace tensorferry
