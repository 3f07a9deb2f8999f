#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/mutex.h"
#include "devices/cuda/context.h"

namespace tensorferry {

// Exports one GPU's allocations to the other processes of this host, and maps theirs. A CudaGpu
// owns it, since it must live as long as the process. Any thread may call it.
class CudaIpc {
 public:
  explicit CudaIpc(PrimaryContext& context) : context_(context) {}

  absl::StatusOr<std::string> Export(const GpuAllocation& allocation);
  absl::StatusOr<GpuBuffer> Import(std::string_view key, uint64_t address, uint64_t size);

 private:
  // Identifies an allocation. Its address may be used again, but not with the same buffer id.
  struct Name {
    uint64_t process;
    uint64_t start;
    uint64_t size;
    uint64_t buffer_id;

    // NOLINTNEXTLINE(modernize-use-nullptr): the 0 that it means is the compiler's own.
    friend auto operator<=>(const Name&, const Name&) = default;
  };
  struct Key {
    Name name;
    CUipcMemHandle handle;
  };
  struct Mapping {
    std::shared_ptr<CUdeviceptr> start;  // Copies that are under way share it.
    Instant last_used;
  };

  absl::StatusOr<std::shared_ptr<CUdeviceptr>> Map(const Key& key);
  bool CloseIdle();

  PrimaryContext& context_;
  Mutex open_mutex_;  // Keeps two threads from mapping the same allocation.
  Mutex mutex_;
  std::map<Name, Mapping> mappings_ ABSL_GUARDED_BY(mutex_);
  bool cleanup_scheduled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry
