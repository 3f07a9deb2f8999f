#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"

#include "base/device_name.h"
#include "devices/gpu.h"
#include "devices/memory_pool.h"
#include "devices/resource_manager.h"
#include "tensorferry/path.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// A device as one session sees it: the memory is the worker's, the resources may be private.
struct Device {
  absl::StatusOr<Tensor> Allocate(DType dtype, const Dims& shape,
                                  Origin origin = Origin::kOther) const;

  DeviceId id;
  std::shared_ptr<MemoryPool> memory;
  Gpu* gpu = nullptr;
  std::shared_ptr<ResourceManager> resources = std::make_shared<ResourceManager>();
};

enum class Resources { kBorrowed, kPrivate };

// An immutable set of devices under one worker name. A worker has one, and each of its sessions has
// one with a subset.
class DeviceManager {
 public:
  DeviceManager(WorkerName worker, std::vector<Device> devices, std::string why_no_gpu = {});

  // The devices `ids` of this manager, for a session in which the worker is called `worker`.
  absl::StatusOr<DeviceManager> ForSession(WorkerName worker, const std::vector<DeviceId>& ids,
                                           Resources resources) const;

  const WorkerName& worker() const { return worker_; }
  std::vector<DeviceId> ids() const;
  const std::vector<Gpu*>& gpus() const { return gpus_; }
  const std::string& why_no_gpu() const { return why_no_gpu_; }
  // On the GPUs that the process already uses. See Gpu::LoadKernels.
  void LoadKernels() const;
  // The GPU that the process probably uses: the only one, or the calling thread's. Null if unknown.
  Gpu* LikeliestGpu() const;

  absl::StatusOr<const Device*> Find(DeviceId id) const;
  // `name` may leave the worker out, but must not name another. Null if it names no device.
  absl::StatusOr<const Device*> Find(const DeviceName& name) const;

 private:
  WorkerName worker_;
  std::vector<Device> devices_;
  std::vector<Gpu*> gpus_;
  std::string why_no_gpu_;
};

// NOT_FOUND, listing what `worker` has instead of `wanted`.
absl::Status NoSuchDevice(const WorkerName& worker, DeviceId wanted,
                          const std::vector<DeviceId>& present);

// A worker's devices: host memory and the GPUs that `options` asks for. Fails only if a GPU that it
// names is missing.
absl::StatusOr<DeviceManager> OpenDevices(const WorkerName& worker, const GpuOptions& options);

}  // namespace tensorferry
