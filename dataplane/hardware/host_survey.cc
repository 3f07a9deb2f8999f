#include "dataplane/hardware/host_survey.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

#include "base/net/network.h"
#include "base/system.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

constexpr char kNvidia[] = "0x10de";
constexpr char kDisplayClass[] = "0x03";

std::vector<PciGpu> ListGpus(const fs::path& sysfs, const std::vector<RdmaPort>& ports) {
  std::vector<PciGpu> gpus;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(sysfs / "bus/pci/devices", absent)) {
    if (ReadLine(device / "vendor") != kNvidia ||
        !ReadLine(device / "class").starts_with(kDisplayClass))
      continue;
    PciGpu& gpu = gpus.emplace_back();
    gpu.pci_address = device.filename();
    const PciPlace place = PlaceOfGpu(gpu.pci_address, sysfs);
    for (const RdmaPort& port : ports) {
      const PciDistance distance = DistanceBetween(place, PlaceOfPort(port, sysfs));
      if (!port.usable() || (!gpu.nearest_port.empty() && distance >= gpu.distance)) continue;
      gpu.nearest_port = port.name();
      gpu.distance = distance;
    }
  }
  std::sort(gpus.begin(), gpus.end(),
            [](const PciGpu& a, const PciGpu& b) { return a.pci_address < b.pci_address; });
  return gpus;
}

std::optional<SharedMemoryLimits> ReadSharedMemoryLimits(const fs::path& kernel) {
  constexpr uint64_t kPage = 4096;
  SharedMemoryLimits limits;
  uint64_t pages = 0;
  if (!absl::SimpleAtoi(ReadLine(kernel / "shmmax"), &limits.bytes) ||
      !absl::SimpleAtoi(ReadLine(kernel / "shmall"), &pages) ||
      !absl::SimpleAtoi(ReadLine(kernel / "shmmni"), &limits.segments)) {
    return std::nullopt;
  }
  limits.bytes = std::min(limits.bytes / kPage, pages) * kPage;
  return limits;
}

}  // namespace

const char* Describe(PciDistance distance) {
  switch (distance) {
    case PciDistance::kSameSwitch:
      return "on the same PCI switch";
    case PciDistance::kSameHostBridge:
      return "on the same host bridge";
    case PciDistance::kSameNumaNode:
      return "on the same NUMA node";
    default:
      return "on another NUMA node";
  }
}

HostSurvey HostSurvey::Read(const fs::path& root, std::optional<int> gid_index) {
  HostSurvey survey;
  const fs::path modules = root / "sys/module";
  std::error_code absent;
  survey.is_this_host = fs::equivalent(root, "/", absent);
  survey.ports = ListRdmaPorts(gid_index, root);
  survey.gpus = ListGpus(root / "sys", survey.ports);
  survey.gpu_driver = ReadLine(modules / "nvidia/version");
  survey.peermem = HasPeerMemory(root / "sys");
  survey.dmabuf =
      absl::StrContains(ReadLine(root / "proc/driver/nvidia/version"), "Open Kernel Module") &&
      KernelIsAtLeast(ReadLine(root / "proc/sys/kernel/osrelease"), 5, 12);
  survey.shared_memory = ReadSharedMemoryLimits(root / "proc/sys/kernel");
  if (!survey.is_this_host) return survey;
  survey.locked_memory_limit = LockedMemoryLimit();
  survey.multipath_routes = ListMultipathRoutes();
  for (const NetworkInterface& interface : ListInterfaces()) {
    if (interface.name == "lo" && !IsLoopback(interface.address))
      survey.addresses_on_loopback.push_back(interface.address);
  }
  return survey;
}

}  // namespace tensorferry
