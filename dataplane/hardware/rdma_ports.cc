#include "dataplane/hardware/rdma_ports.h"

#include <linux/capability.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "dataplane/hardware/rdma_fabric.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLeastLockedMemory = 64 << 20;
// Eight ports' queues take about a quarter of it.
constexpr uint64_t kGenerousLimit = uint64_t{4} << 30;
constexpr char kAmazon[] = "0x1d0f";

// "4: ACTIVE" without its number.
std::string ReadState(const fs::path& file) {
  const std::string line = ReadLine(file);
  return line.substr(line.find(' ') + 1);
}

// From "mlx5_0" to "uverbs0".
std::map<std::string, std::string> ListDeviceNodes(const fs::path& root) {
  std::map<std::string, std::string> nodes;
  std::error_code absent;
  for (const fs::path& node : fs::directory_iterator(root / "sys/class/infiniband_verbs", absent))
    nodes[ReadLine(node / "ibdev")] = node.filename();
  return nodes;
}

RdmaPort::Obstacle ObstacleOfDevice(const fs::path& device, const fs::path& root,
                                    const std::string& node) {
  using enum RdmaPort::Obstacle;
  if (ReadLine(device / "device/vendor") == kAmazon) return kEfa;
  if (ReadState(device / "node_type") == "RNIC") return kIwarp;
  if (node.empty()) return kNoDeviceNode;
  if (access((root / node.substr(1)).c_str(), R_OK | W_OK) == 0) return kNone;
  return errno == ENOENT ? kNoDeviceNode : kNoAccess;
}

bool MayIgnoreLockedMemoryLimit() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  // The root of a user namespace has the capability in name only.
  const bool real_root = ReadLine("/proc/self/uid_map").ends_with("4294967295");
  return real_root && syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
}

}  // namespace

std::string RdmaPort::name() const { return absl::StrCat(device, ":", number); }

std::string RdmaPort::WhyUnusable() const {
  switch (obstacle) {
    case Obstacle::kEfa:
      return "is an EFA, which has no reliable connections (RC)";
    case Obstacle::kIwarp:
      return "is iWARP, which UCX does not support";
    case Obstacle::kNoDeviceNode:
      return absl::StrCat("has no ", device_node.empty() ? "device node" : device_node);
    case Obstacle::kNoAccess:
      return absl::StrCat("needs access to ", device_node);
    case Obstacle::kNoGid:
      return "has no usable GID";
    case Obstacle::kNoPartition:
      return "has no usable partition key";
    default:
      return active() ? "" : absl::StrCat("is ", state);
  }
}

std::vector<RdmaPort> ListRdmaPorts(std::optional<int> gid_index, const fs::path& root) {
  std::vector<RdmaPort> ports;
  const std::map<std::string, std::string> nodes = ListDeviceNodes(root);
  const FabricReader fabrics(root, gid_index);
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(root / "sys/class/infiniband", absent)) {
    RdmaPort of_device;
    of_device.device = device.filename();
    if (!absl::SimpleAtoi(ReadLine(device / "device/numa_node"), &of_device.numa_node))
      of_device.numa_node = -1;
    if (const auto node = nodes.find(of_device.device); node != nodes.end())
      of_device.device_node = "/dev/infiniband/" + node->second;
    of_device.obstacle = ObstacleOfDevice(device, root, of_device.device_node);
    for (const fs::path& folder : fs::directory_iterator(device / "ports", absent)) {
      RdmaPort port = of_device;
      if (!absl::SimpleAtoi(folder.filename().string(), &port.number)) continue;
      port.link_layer = ReadLine(folder / "link_layer");
      const std::string rate = ReadLine(folder / "rate");  // "400 Gb/sec (4X NDR)"
      if (!absl::SimpleAtod(rate.substr(0, rate.find(' ')), &port.gigabits)) port.gigabits = 0;
      // After the rate: Soft-RoCE answers with the old state if its interface is going down, but
      // only once that is over.
      port.state = ReadState(folder / "state");
      if (port.usable()) fabrics.Read(folder, port);
      ports.push_back(std::move(port));
    }
  }
  std::sort(ports.begin(), ports.end(), [](const RdmaPort& a, const RdmaPort& b) {
    return PortNameIsBefore(a.name(), b.name());
  });
  return ports;
}

bool PortIsActive(const std::string& name, const fs::path& root) {
  const size_t colon = name.rfind(':');
  return ReadState(root / "sys/class/infiniband" / name.substr(0, colon) / "ports" /
                   name.substr(colon + 1) / "state") == "ACTIVE";
}

bool PortNameIsBefore(const std::string& a, const std::string& b) {
  return a.size() != b.size() ? a.size() < b.size() : a < b;
}

int CurrentNumaNode() {
  unsigned node = 0;
  return getcpu(nullptr, &node) == 0 ? static_cast<int>(node) : -1;
}

bool KernelCopiesPinnedPages() {
  static const bool copies = KernelIsAtLeast(ReadLine("/proc/sys/kernel/osrelease"), 5, 12);
  return copies;
}

std::optional<uint64_t> LockedMemoryLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ||
      MayIgnoreLockedMemoryLimit()) {
    return std::nullopt;
  }
  return limit.rlim_cur;
}

bool IsTight(std::optional<uint64_t> locked_memory_limit) {
  return locked_memory_limit.value_or(kGenerousLimit) < kGenerousLimit;
}

absl::Status CheckLockedMemory(std::optional<uint64_t> limit) {
  if (limit.value_or(kLeastLockedMemory) >= kLeastLockedMemory) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "the locked-memory limit is ",
               FormatByteSize(*limit), " and RDMA needs ", FormatByteSize(kLeastLockedMemory),
               "; raise it with `ulimit -l unlimited`");
}

}  // namespace tensorferry
