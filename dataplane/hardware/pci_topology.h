// How near a GPU is to an RDMA card.
#pragma once

#include <filesystem>
#include <string>

#include "dataplane/hardware/rdma_ports.h"

namespace tensorferry {

// What lies between two PCI devices, nearest first.
enum class PciDistance { kSameSwitch, kSameHostBridge, kSameNumaNode, kAcrossNumaNodes };

// `gpu` is its PCI address, such as "0000:17:00.0".
PciDistance DistanceBetween(const std::string& gpu, const RdmaPort& port,
                            const std::filesystem::path& sysfs = "/sys");

// Whether the kernel module is loaded through which RDMA cards reach GPU memory without dmabuf.
bool HasPeerMemory(const std::filesystem::path& sysfs = "/sys");

}  // namespace tensorferry
