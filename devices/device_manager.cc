#include "devices/device_manager.h"

#include "absl/strings/str_join.h"

#include "base/dtype.h"
#include "base/status.h"

namespace tensorferry {

absl::StatusOr<Tensor> Device::Allocate(DType dtype, const Dims& shape) const {
  FERRY_ASSIGN_OR_RETURN(const uint64_t size, CheckedByteSize(SizeOf(dtype), shape));
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<void> block, memory->Allocate(size));
  TensorView view(block.get(), dtype, shape);
  view.device = id;
  return Tensor(std::move(view), std::move(block));
}

absl::StatusOr<DeviceManager> DeviceManager::ForSession(WorkerName worker,
                                                        const std::vector<DeviceId>& ids,
                                                        Resources resources) const {
  std::vector<Device> devices;
  for (DeviceId id : ids) {
    FERRY_ASSIGN_OR_RETURN(const Device* device, Find(id));
    devices.push_back(resources == Resources::kBorrowed ? *device : Device{id, device->memory});
  }
  return DeviceManager(std::move(worker), std::move(devices));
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
  return NoSuchDevice(worker_, id, ids());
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

}  // namespace tensorferry
