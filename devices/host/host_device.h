#pragma once

#include "devices/device_manager.h"

namespace tensorferry {

// Pooled host memory, aligned to 64 bytes.
Device MakeHostDevice(int index = 0);

}  // namespace tensorferry
