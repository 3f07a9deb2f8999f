// How near a GPU is to an RDMA card.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "dataplane/hardware/rdma_ports.h"

namespace tensorferry {

// What lies between two PCI devices, nearest first.
enum class PciDistance { kSameSwitch, kSameHostBridge, kSameNumaNode, kAcrossNumaNodes };

// Where a device is plugged in.
struct PciPlace {
  // From the host bridge down, such as pci0000:16, 0000:16:01.0, 0000:17:00.0.
  std::vector<std::string> chain;
  int numa_node = -1;
};

// `gpu` is its PCI address, such as "0000:17:00.0".
PciPlace PlaceOfGpu(const std::string& gpu, const std::filesystem::path& sysfs = "/sys");
PciPlace PlaceOfPort(const RdmaPort& port, const std::filesystem::path& sysfs = "/sys");

PciDistance DistanceBetween(const PciPlace& a, const PciPlace& b);

// Whether the kernel module is loaded through which RDMA cards reach GPU memory without dmabuf.
bool HasPeerMemory(const std::filesystem::path& sysfs = "/sys");

}  // namespace tensorferry
