#include "devices/worker_devices.h"

#include <algorithm>

#include "base/status.h"
#include "devices/host/host_device.h"

namespace tensorferry {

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
  return DeviceManager(worker, devices);
}

}  // namespace tensorferry
