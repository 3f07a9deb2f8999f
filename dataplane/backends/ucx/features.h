#pragma once

#include <string>

#include "absl/status/status.h"

#include "devices/gpu.h"

namespace tensorferry {

// Of the UCX in this process.
struct UcxFeatures {
  std::string version;
  bool cuda = false;
  bool dmabuf = false;
  bool several_rails = false;
  bool sees_unmapping = false;
};

UcxFeatures QueryUcxFeatures();

// Empty if nothing that can be seen without trying stands in its way.
std::string WhyNoGpuDirect(const Gpu& gpu);

// Two copies would both hook the process's memory calls, and each could miss what is freed.
absl::Status CheckOnlyOneUcxIsLoaded();

}  // namespace tensorferry
