// How UCX is set up for one RDMA port.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dataplane/backends/ucx/context.h"
#include "dataplane/hardware/rdma_ports.h"
#include "tensorferry/path.h"

namespace tensorferry {

// Of each queue pair, unless locked memory is tight. A few hundred blocks then start at once.
inline constexpr size_t kSendQueueLength = 512;

// What the settings depend on, besides the user's UCX_* variables.
struct PortSetup {
  std::string port;  // "mlx5_0:1"
  bool ethernet = false;
  RdmaOptions options = {};
  bool gpudirect = false;
  std::optional<uint64_t> locked_memory_limit = {};
  size_t ports_sharing_limit = 1;  // Each port counts against that limit on its own.
  UcxVersion version = {};
  bool sees_unmapping = true;                // Whether UCX's hooks see memory being unmapped.
  std::optional<int> needed_gid_index = {};  // As RdmaPort's.
  bool kernel_copies_pinned_pages = KernelCopiesPinnedPages();
};

// An error if UCX_TLS leaves out both kinds of RC.
absl::Status CheckUcxAllowsRc();

std::vector<UcxSetting> SettingsFor(const PortSetup& setup);

}  // namespace tensorferry
