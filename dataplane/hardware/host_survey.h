// What /sys and /proc say about a host, for `tensorferry doctor`.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "dataplane/hardware/multipath_routes.h"
#include "dataplane/hardware/pci_topology.h"
#include "dataplane/hardware/rdma_ports.h"

namespace tensorferry {

const char* Describe(PciDistance distance);

struct PciGpu {
  std::string pci_address;
  // Among the usable RDMA ports; empty if there is none.
  std::string nearest_port;
  PciDistance distance = PciDistance::kAcrossNumaNodes;
};

struct SharedMemoryLimits {
  uint64_t bytes = 0;
  uint64_t segments = 0;
};

struct HostSurvey {
  // `root` holds the host's sys, proc and dev folders. `gid_index` is the user's choice.
  static HostSurvey Read(const std::filesystem::path& root, std::optional<int> gid_index = {});

  bool is_this_host = true;
  std::vector<RdmaPort> ports;
  std::vector<PciGpu> gpus;
  std::string gpu_driver;  // Its version; empty if it is not loaded.
  bool peermem = false;
  bool dmabuf = false;  // As far as the kernel and the driver go.
  std::optional<SharedMemoryLimits> shared_memory;

  // Known only of this host.
  std::optional<uint64_t> locked_memory_limit;
  std::vector<MultipathRoute> multipath_routes;
  std::vector<std::string> addresses_on_loopback;  // Those that other hosts may reach.
};

// One line of the doctor's report.
struct Finding {
  std::string topic;
  std::string fact;
  std::string remedy = {};  // Empty if nothing is wrong.
};

}  // namespace tensorferry
