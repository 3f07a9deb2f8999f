#include "dataplane/hardware/pci_topology.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"

#include "base/system.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

// From the host bridge down, such as pci0000:16, 0000:16:01.0, 0000:17:00.0.
std::vector<std::string> PciChain(const fs::path& device) {
  std::error_code absent;
  std::vector<std::string> chain;
  for (const fs::path& part : fs::canonical(device, absent)) {
    if (!chain.empty() || part.string().starts_with("pci0")) chain.push_back(part);
  }
  return chain;
}

}  // namespace

PciDistance DistanceBetween(const std::string& gpu, const RdmaPort& port, const fs::path& sysfs) {
  const fs::path device = sysfs / "bus/pci/devices" / gpu;
  const std::vector<std::string> a = PciChain(device);
  const std::vector<std::string> b = PciChain(sysfs / "class/infiniband" / port.device / "device");
  const auto shared = std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
  if (shared >= 2) return PciDistance::kSameSwitch;
  if (shared == 1) return PciDistance::kSameHostBridge;
  return ReadLine(device / "numa_node") == absl::StrCat(port.numa_node)
             ? PciDistance::kSameNumaNode
             : PciDistance::kAcrossNumaNodes;
}

bool HasPeerMemory(const fs::path& sysfs) {
  std::error_code absent;
  return fs::exists(sysfs / "module/nvidia_peermem", absent) ||
         fs::exists(sysfs / "module/nv_peer_mem", absent);
}

}  // namespace tensorferry
