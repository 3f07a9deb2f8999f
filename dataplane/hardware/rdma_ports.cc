#include "dataplane/hardware/rdma_ports.h"

#include <linux/capability.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "dataplane/hardware/pci_topology.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLeastLockedMemory = 64 << 20;

// "4: ACTIVE" without its number.
std::string ReadState(const fs::path& file) {
  const std::string line = ReadLine(file);
  return line.substr(line.find(' ') + 1);
}

std::string DescribeStates(const std::vector<RdmaPort>& ports) {
  return absl::StrJoin(ports, ", ", [](std::string* out, const RdmaPort& port) {
    absl::StrAppend(out, port.name(), " is ", port.state);
  });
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

std::vector<RdmaPort> ListRdmaPorts(const fs::path& sysfs) {
  std::vector<RdmaPort> ports;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(sysfs / "class/infiniband", absent)) {
    for (const fs::path& folder : fs::directory_iterator(device / "ports", absent)) {
      RdmaPort port;
      port.device = device.filename();
      if (!absl::SimpleAtoi(folder.filename().string(), &port.number)) continue;
      port.state = ReadState(folder / "state");
      port.link_layer = ReadLine(folder / "link_layer");
      const std::string rate = ReadLine(folder / "rate");  // "400 Gb/sec (4X NDR)"
      if (!absl::SimpleAtod(rate.substr(0, rate.find(' ')), &port.gigabits)) port.gigabits = 0;
      if (!absl::SimpleAtoi(ReadLine(device / "device/numa_node"), &port.numa_node))
        port.numa_node = -1;
      ports.push_back(std::move(port));
    }
  }
  std::sort(ports.begin(), ports.end(), [](const RdmaPort& a, const RdmaPort& b) {
    return std::tuple(a.device.size(), a.device, a.number) <
           std::tuple(b.device.size(), b.device, b.number);
  });
  return ports;
}

absl::StatusOr<std::vector<RdmaPort>> ChooseRdmaPorts(const std::vector<RdmaPort>& all,
                                                      const std::vector<std::string>& wanted,
                                                      int numa_node, const std::string& gpu,
                                                      const fs::path& sysfs) {
  if (all.empty()) return absl::NotFoundError("there is no RDMA device");
  std::vector<RdmaPort> ports = wanted.empty() ? all : std::vector<RdmaPort>();
  for (const std::string& name : wanted) {
    const size_t before = ports.size();
    std::copy_if(all.begin(), all.end(), std::back_inserter(ports),
                 [&](const RdmaPort& port) { return name == port.device || name == port.name(); });
    if (ports.size() == before) {
      return Invalid("there is no RDMA device ", Quoted(name), " (", DescribeStates(all), ")");
    }
  }
  const std::string states = DescribeStates(ports);
  std::erase_if(ports, [](const RdmaPort& port) { return !port.active(); });
  if (ports.empty())
    return Error(absl::StatusCode::kUnavailable, "no RDMA port is active (", states, ")");
  if (!wanted.empty()) return ports;

  // Speed comes first: a slow card nearby is usually the one for storage or management.
  const auto merit = [&](const RdmaPort& port) {
    const int distance = gpu.empty() ? 0 : static_cast<int>(DistanceBetween(gpu, port, sysfs));
    return std::tuple(port.gigabits, -distance, port.numa_node == numa_node);
  };
  const auto best = merit(
      *std::max_element(ports.begin(), ports.end(),
                        [&](const RdmaPort& a, const RdmaPort& b) { return merit(a) < merit(b); }));
  std::erase_if(ports, [&](const RdmaPort& port) { return merit(port) < best; });
  return ports;
}

int CurrentNumaNode() {
  unsigned node = 0;
  return getcpu(nullptr, &node) == 0 ? static_cast<int>(node) : -1;
}

std::optional<uint64_t> LockedMemoryLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ||
      MayIgnoreLockedMemoryLimit()) {
    return std::nullopt;
  }
  return limit.rlim_cur;
}

absl::Status CheckLockedMemory(std::optional<uint64_t> limit) {
  if (limit.value_or(kLeastLockedMemory) >= kLeastLockedMemory) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "the locked-memory limit is ",
               FormatByteSize(*limit), " and RDMA needs ", FormatByteSize(kLeastLockedMemory),
               "; raise it with `ulimit -l unlimited`");
}

}  // namespace tensorferry
