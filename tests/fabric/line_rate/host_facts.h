// What a host shows of the things that limit an RDMA transfer.
#pragma once

#include <sched.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "dataplane/hardware/rdma_ports.h"
#include "nlohmann/json.hpp"

namespace tensorferry::fabric {

// For a worker's poller and its caller, with room for the rest.
inline constexpr int kEnoughCores = 4;

// A device's way to the CPU. Rates are in Gbit/s after line coding, and 0 if unknown.
struct PcieFacts {
  double gigabits = 0;          // Of the slowest link on the way.
  double capable_gigabits = 0;  // Of the device itself.
  bool iommu = false;           // It translates the device's addresses.
  bool acs = false;             // A switch redirects its peer-to-peer traffic. Only root sees this.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PcieFacts, gigabits, capable_gigabits, iommu, acs)

struct CardFacts {
  std::string name;  // "mlx5_0:1"
  std::string link_layer = {};
  double gigabits = 0;
  int mtu = 0;  // 0 if unknown.
  bool emulated = false;
  PcieFacts pcie = {};
  bool far_from_cores = false;                 // This process may run on none of its NUMA node's.
  std::vector<int> gpu_distances = {};         // A PciDistance for each GPU.
  std::map<std::string, int64_t> errors = {};  // Its counters of errors and congestion.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CardFacts, name, link_layer, gigabits, mtu, emulated, pcie,
                                   far_from_cores, gpu_distances, errors)

struct HostFacts {
  // `gpus` are PCI addresses.
  static HostFacts Read(const std::vector<RdmaPort>& ports, const std::vector<std::string>& gpus,
                        const std::filesystem::path& sysfs = "/sys");

  std::string name;
  std::string boot_id = {};
  int cores = 0;               // That this process may run on.
  int64_t locked_memory = -1;  // Its limit in bytes; -1 if there is none.
  bool peermem = false;
  bool simulated_gpus = false;
  std::vector<CardFacts> cards = {};  // The usable ports.
  std::vector<PcieFacts> gpus = {};
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HostFacts, name, boot_id, cores, locked_memory, peermem,
                                   simulated_gpus, cards, gpus)

// Those of this thread's cores that are on the RDMA device's NUMA node; all if it has none.
cpu_set_t CoresNear(const std::string& device, const std::filesystem::path& sysfs = "/sys");

}  // namespace tensorferry::fabric
