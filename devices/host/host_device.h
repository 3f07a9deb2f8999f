#pragma once

#include "devices/device_manager.h"

namespace tensorferry {

// Pooled host memory, aligned to 64 bytes.
Device MakeHostDevice(int index = 0);
// Memory with the same alignment, which is freed rather than pooled.
absl::StatusOr<MemoryOwner> AllocateOnHost(size_t size);

}  // namespace tensorferry
