#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/mutex.h"
#include "devices/cuda/context.h"

namespace tensorferry {

// Shares one GPU's allocations with the other processes of this host, and maps theirs. It must live
// as long as the process.
class CudaIpc {
 public:
  explicit CudaIpc(PrimaryContext& context) : context_(context) {}

  absl::StatusOr<std::string> Export(const GpuAllocation& allocation);
  absl::StatusOr<GpuBuffer> Import(std::string_view key, uint64_t address, uint64_t size);

 private:
  // An address may be used again, but not with the same buffer id.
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
  Mutex open_mutex_;
  Mutex mutex_;
  std::map<Name, Mapping> mappings_ ABSL_GUARDED_BY(mutex_);
  bool cleanup_scheduled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry
