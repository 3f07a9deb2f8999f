#pragma once

#include <vector>

#include "absl/status/statusor.h"

#include "devices/device_manager.h"
#include "devices/gpu.h"
#include "tensorferry/path.h"

namespace tensorferry {

// Host memory and the GPUs that `options` asks for. It fails only if one that is named is missing.
absl::StatusOr<DeviceManager> OpenDevices(const WorkerName& worker, const GpuOptions& options);

}  // namespace tensorferry
