// What `doctor` learns about a host by reading.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "dataplane/rdma/ports.h"

namespace tensorferry {

// What lies between two PCI devices, nearest first.
enum class PciDistance { kSameSwitch, kSameHostBridge, kSameNumaNode, kAcrossNumaNodes };

const char* Describe(PciDistance distance);

struct Gpu {
  std::string pci_address;
  int numa_node = -1;
  // Among the active RDMA ports; empty if there is none.
  std::string nearest_port;
  PciDistance distance = PciDistance::kAcrossNumaNodes;
};

struct SharedMemoryLimits {
  uint64_t bytes = 0;
  uint64_t segments = 0;
};

struct HostSurvey {
  // `root` holds the host's sys and proc folders.
  static HostSurvey Read(const std::filesystem::path& root);

  bool is_this_host = true;
  std::vector<RdmaPort> ports;
  std::vector<Gpu> gpus;
  std::string gpu_driver;  // Its version; empty if it is not loaded.
  bool peermem = false;
  bool dmabuf = false;  // As far as the kernel and the driver go.
  std::optional<SharedMemoryLimits> shared_memory;
};

}  // namespace tensorferry
