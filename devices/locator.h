#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"

#include "devices/device_manager.h"
#include "devices/gpu.h"

namespace tensorferry {

// Checks that tensors are on the devices that their views name, and remembers the GPUs that it
// finds. A wrong pointer would crash the process, or end all of its work on that GPU. Each API call
// makes its own, which is not thread-safe.
class Locator {
 public:
  explicit Locator(const DeviceManager& devices) : devices_(devices) {}

  // The tensor's GPU, or null for host memory.
  absl::StatusOr<Gpu*> Locate(DeviceId device, const StridedBytes& tensor);
  // Fails unless the session has all the GPUs that were found.
  absl::Status CheckAmong(const DeviceManager& session_devices) const;
  // For memory that will move in pieces, maybe while the program's kernels wait for that.
  void Preload() const;
  // Whether RecordEvents may have any.
  bool has_events(void* stream) const { return stream != nullptr || !used_.empty(); }
  // Records the events that a transfer of the located tensors must wait for.
  absl::StatusOr<GpuEvents> RecordEvents(void* stream) const;

 private:
  absl::Status CheckOnHost(const std::byte* address);
  absl::Status CheckOnGpu(Gpu& gpu, MutableBytes extent);

  const DeviceManager& devices_;
  std::vector<Gpu*> used_;
  size_t gpu_tensors_ = 0;
  // Views of one allocation usually come in a row, so the driver is asked once for all.
  std::optional<GpuAllocation> last_allocation_;
  uintptr_t last_host_block_ = 0;
};

}  // namespace tensorferry
