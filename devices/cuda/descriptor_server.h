// Virtual memory reaches another process as a file descriptor, which only a Unix socket can carry.
// The exporter makes each descriptor on request, since one that it kept would keep the memory too.
#pragma once

#include "absl/status/statusor.h"

#include "base/system.h"
#include "devices/gpu.h"

namespace tensorferry {

// Sets the handle of `exported`, with which a process of this user can request that allocation and
// no other. The first call starts the "ferry-export" thread.
absl::Status OfferDescriptor(GpuExport& exported);

// Waits for the exporter, for a few seconds at most.
absl::StatusOr<FileDescriptor> RequestDescriptor(const GpuExport& exported);

}  // namespace tensorferry
