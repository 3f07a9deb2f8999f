#include "dataplane/hardware/pci_topology.h"

#include <algorithm>

#include "absl/strings/numbers.h"

#include "base/system.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

PciPlace PlaceOfDevice(const fs::path& device) {
  std::error_code absent;
  PciPlace place;
  for (const fs::path& part : fs::canonical(device, absent)) {
    if (!place.chain.empty() || part.string().starts_with("pci0")) place.chain.push_back(part);
  }
  if (!absl::SimpleAtoi(ReadLine(device / "numa_node"), &place.numa_node)) place.numa_node = -1;
  return place;
}

}  // namespace

PciPlace PlaceOfGpu(const std::string& gpu, const fs::path& sysfs) {
  return PlaceOfDevice(sysfs / "bus/pci/devices" / gpu);
}

PciPlace PlaceOfPort(const RdmaPort& port, const fs::path& sysfs) {
  return PlaceOfDevice(sysfs / "class/infiniband" / port.device / "device");
}

PciDistance DistanceBetween(const PciPlace& a, const PciPlace& b) {
  const auto shared = std::ranges::mismatch(a.chain, b.chain).in1 - a.chain.begin();
  if (shared >= 2) return PciDistance::kSameSwitch;
  if (shared == 1) return PciDistance::kSameHostBridge;
  return a.numa_node == b.numa_node ? PciDistance::kSameNumaNode : PciDistance::kAcrossNumaNodes;
}

bool HasPeerMemory(const fs::path& sysfs) {
  std::error_code absent;
  return fs::exists(sysfs / "module/nvidia_peermem", absent) ||
         fs::exists(sysfs / "module/nv_peer_mem", absent);
}

}  // namespace tensorferry
