#include "tests/fabric/line_rate/host_facts.h"

#include <array>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

#include "base/net/network.h"
#include "base/system.h"
#include "dataplane/hardware/pci_topology.h"
#include "dataplane/hardware/rdma_mtu.h"

namespace tensorferry::fabric {
namespace {

namespace fs = std::filesystem;

// InfiniBand's own, then mlx5's, then Soft-RoCE's.
constexpr std::array kErrorCounters = {
    "counters/symbol_error",          "counters/link_error_recovery",
    "counters/link_downed",           "counters/port_rcv_errors",
    "counters/port_xmit_discards",    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",     "hw_counters/implied_nak_seq_err",
    "hw_counters/out_of_sequence",    "hw_counters/out_of_buffer",
    "hw_counters/rnr_nak_retry_err",  "hw_counters/roce_adp_retrans",
    "hw_counters/np_cnp_sent",        "hw_counters/rp_cnp_handled",
    "hw_counters/duplicate_request",  "hw_counters/out_of_seq_request",
    "hw_counters/completer_retry_err"};

// The number that a file such as "16.0 GT/s PCIe" begins with, or 0.
double NumberIn(const fs::path& file) { return std::strtod(ReadLine(file).c_str(), nullptr); }

double LinkGigabits(const fs::path& device, const char* speed, const char* width) {
  const double transfers = NumberIn(device / speed);
  const double coding = transfers < 8 ? 0.8 : transfers < 64 ? 128.0 / 130 : 242.0 / 256;
  return transfers * coding * NumberIn(device / width);
}

// Walks the extended capabilities to that of Access Control Services.
bool RedirectsPeerTraffic(const fs::path& bridge) {
  constexpr uint32_t kAcs = 0x0d;
  constexpr uint32_t kRedirectRequestsOrCompletions = 0x0c << 16;
  std::array<uint32_t, 1025> config{};
  std::ifstream(bridge / "config").read(reinterpret_cast<char*>(config.data()), 4096);
  for (uint32_t word = 0x100 / 4, steps = 0; word != 0 && steps < config.size(); ++steps) {
    if ((config[word] & 0xffff) == kAcs) return config[word + 1] & kRedirectRequestsOrCompletions;
    word = config[word] >> 22;
  }
  return false;
}

// An idle GPU slows its link down, so only the lanes count for one.
PcieFacts ReadPcie(const fs::path& link, bool is_gpu) {
  std::error_code absent;
  const fs::path device = fs::canonical(link, absent);
  if (absent) return {};
  PcieFacts pcie{.capable_gigabits = LinkGigabits(device, "max_link_speed", "max_link_width"),
                 .iommu = ReadLine(device / "iommu_group/type").starts_with("DMA")};
  const char* speed = is_gpu ? "max_link_speed" : "current_link_speed";
  for (fs::path at = device; fs::exists(at / "config", absent); at = at.parent_path()) {
    const double gigabits = LinkGigabits(at, speed, "current_link_width");
    if (gigabits > 0 && (pcie.gigabits == 0 || gigabits < pcie.gigabits)) pcie.gigabits = gigabits;
    const bool in_switch = at != device && fs::exists(at.parent_path() / "config", absent);
    pcie.acs |= in_switch && RedirectsPeerTraffic(at);
  }
  return pcie;
}

cpu_set_t OwnCores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof(cores), &cores);
  return cores;
}

CardFacts ReadCard(const RdmaPort& port, const std::vector<std::string>& gpus,
                   const fs::path& sysfs) {
  const fs::path folder = sysfs / "class/infiniband" / port.device;
  const cpu_set_t near = CoresNear(port.device, sysfs);
  std::error_code absent;
  CardFacts card{.name = port.name(),
                 .link_layer = port.link_layer,
                 .gigabits = port.gigabits,
                 .mtu = ActiveMtu(port).value_or(0),
                 // Soft-RoCE and Soft-iWARP name the interface that they run on.
                 .emulated = fs::exists(folder / "parent", absent),
                 .pcie = ReadPcie(folder / "device", /*is_gpu=*/false),
                 .far_from_cores = CPU_COUNT(&near) == 0};
  for (const std::string& gpu : gpus) {
    const PciDistance distance = DistanceBetween(PlaceOfGpu(gpu, sysfs), PlaceOfPort(port, sysfs));
    card.gpu_distances.push_back(static_cast<int>(distance));
  }
  for (const fs::path counter : kErrorCounters) {
    const double count = NumberIn(folder / "ports" / absl::StrCat(port.number) / counter);
    if (count > 0) card.errors[counter.filename()] = static_cast<int64_t>(count);
  }
  return card;
}

}  // namespace

HostFacts HostFacts::Read(const std::vector<RdmaPort>& ports, const std::vector<std::string>& gpus,
                          const fs::path& sysfs) {
  const cpu_set_t cores = OwnCores();
  HostFacts host{.name = HostName(),
                 .boot_id = ReadLine("/proc/sys/kernel/random/boot_id"),
                 .cores = CPU_COUNT(&cores),
                 .peermem = HasPeerMemory(sysfs)};
  if (const auto limit = LockedMemoryLimit()) host.locked_memory = static_cast<int64_t>(*limit);
  for (const RdmaPort& port : ports) {
    if (port.usable()) host.cards.push_back(ReadCard(port, gpus, sysfs));
  }
  for (const std::string& gpu : gpus)
    host.gpus.push_back(ReadPcie(sysfs / "bus/pci/devices" / gpu, /*is_gpu=*/true));
  return host;
}

cpu_set_t CoresNear(const std::string& device, const fs::path& sysfs) {
  const cpu_set_t own = OwnCores();
  const std::string list = ReadLine(sysfs / "class/infiniband" / device / "device/local_cpulist");
  if (list.empty()) return own;
  cpu_set_t near{};
  for (const absl::string_view range : absl::StrSplit(list, ',')) {  // "0-15,32-47"
    const std::vector<std::string> ends = absl::StrSplit(range, '-');
    for (int core = std::stoi(ends.front()); core <= std::stoi(ends.back()); ++core) {
      if (CPU_ISSET(core, &own)) CPU_SET(core, &near);
    }
  }
  return near;
}

}  // namespace tensorferry::fabric
