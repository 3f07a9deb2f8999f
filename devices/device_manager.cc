#include "devices/device_manager.h"

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "absl/strings/str_join.h"

#include "base/log.h"
#include "base/status.h"
#include "devices/host/host_device.h"
#include "tensor/dtype.h"

namespace tensorferry {

absl::StatusOr<Tensor> Device::Allocate(DType dtype, const Dims& shape, Origin origin) const {
  FERRY_ASSIGN_OR_RETURN(const uint64_t size, CheckedByteSize(SizeOf(dtype), shape));
  // On a GPU, Python makes PyTorch's tensors of both PyTorch's and NumPy's.
  absl::StatusOr<MemoryOwner> block =
      gpu != nullptr && origin != Origin::kOther ? gpu->AllocateFromProgram(size) : MemoryOwner();
  if (block.ok() && *block == nullptr) block = memory->Allocate(size);
  if (!block.ok()) return WithContext(ToString(id), block.status());
  TensorView view(block->get(), dtype, shape);
  view.device = id;
  view.origin = origin;
  return Tensor(std::move(view), *std::move(block));
}

DeviceManager::DeviceManager(WorkerName worker, std::vector<Device> devices, std::string why_no_gpu)
    : worker_(std::move(worker)), devices_(std::move(devices)), why_no_gpu_(std::move(why_no_gpu)) {
  for (const Device& device : devices_) {
    if (device.gpu != nullptr) gpus_.push_back(device.gpu);
  }
}

void DeviceManager::LoadKernels() const {
  for (Gpu* gpu : gpus_) {
    if (gpu->in_use()) gpu->LoadKernels();
  }
}

Gpu* DeviceManager::LikeliestGpu() const {
  if (gpus_.size() == 1) return gpus_[0];
  const auto current = std::find_if(gpus_.begin(), gpus_.end(), std::mem_fn(&Gpu::is_current));
  return current == gpus_.end() ? nullptr : *current;
}

absl::StatusOr<DeviceManager> DeviceManager::ForSession(WorkerName worker,
                                                        const std::vector<DeviceId>& ids,
                                                        Resources resources) const {
  std::vector<Device> devices;
  for (DeviceId id : ids) {
    FERRY_ASSIGN_OR_RETURN(const Device* device, Find(id));
    devices.push_back(resources == Resources::kBorrowed ? *device
                                                        : Device{id, device->memory, device->gpu});
  }
  return DeviceManager(std::move(worker), std::move(devices), why_no_gpu_);
}

std::vector<DeviceId> DeviceManager::ids() const {
  std::vector<DeviceId> ids;
  ids.reserve(devices_.size());
  for (const Device& device : devices_) ids.push_back(device.id);
  return ids;
}

absl::StatusOr<const Device*> DeviceManager::Find(DeviceId id) const {
  for (const Device& device : devices_) {
    if (device.id == id) return &device;
  }
  absl::Status missing = NoSuchDevice(worker_, id, ids());
  if (id.type != DeviceType::kGpu || why_no_gpu_.empty()) return missing;
  return Error(missing.code(), missing.message(), "; ", why_no_gpu_);
}

absl::StatusOr<const Device*> DeviceManager::Find(const DeviceName& name) const {
  if (!name.Matches({worker_.job, worker_.replica, worker_.task, {}, {}})) {
    return Invalid(name.ToString(), " is not a device of this worker, ", worker_.ToString());
  }
  FERRY_ASSIGN_OR_RETURN(const std::optional<DeviceId> id, name.device());
  if (!id) return nullptr;
  return Find(*id);
}

absl::Status NoSuchDevice(const WorkerName& worker, DeviceId wanted,
                          const std::vector<DeviceId>& present) {
  return Error(absl::StatusCode::kNotFound, "the session has no ", worker.ToString(),
               ToString(wanted), "; of that worker it has ",
               absl::StrJoin(present, ", ",
                             [](std::string* out, DeviceId id) { out->append(ToString(id)); }));
}

absl::StatusOr<DeviceManager> OpenDevices(const WorkerName& worker, const GpuOptions& options) {
  std::vector<Device> devices = {MakeHostDevice()};
  if (options.devices && options.devices->empty()) {
    return DeviceManager(worker, devices, "the worker was started without GPUs");
  }
  const absl::StatusOr<std::vector<Gpu*>>& gpus = DiscoverGpus();
  if (!gpus.ok() && options.devices) return WithContext("cannot use a GPU", gpus.status());
  if (!gpus.ok()) return DeviceManager(worker, devices, std::string(gpus.status().message()));

  const std::vector<int> named = options.devices.value_or(std::vector<int>());
  for (int index : named) {
    if (index >= 0 && index < std::ssize(*gpus)) continue;
    return Error(absl::StatusCode::kNotFound, "there is no GPU ", index, "; this process sees ",
                 gpus->size(), ", numbered from 0");
  }
  for (Gpu* gpu : *gpus) {
    if (!named.empty() && std::count(named.begin(), named.end(), gpu->index()) == 0) continue;
    devices.push_back({{DeviceType::kGpu, gpu->index()}, gpu->memory(), gpu});
  }
  if (const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
      queues != nullptr && std::string_view(queues) == "1") {
    Log(LogLevel::kWarning,
        "with CUDA_DEVICE_MAX_CONNECTIONS=1, streams share a queue on the GPU, so a transfer may "
        "wait behind the program's own work; do not queue work that waits for a transfer");
  }
  return DeviceManager(worker, devices);
}

}  // namespace tensorferry
