// This host's RDMA ports, and which of them a worker should use.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tensorferry {

struct RdmaPort {
  // As UCX names it: "mlx5_0:1".
  std::string name() const;
  bool active() const { return state == "ACTIVE"; }

  std::string device;
  int number = 1;
  std::string state;       // "ACTIVE", "DOWN", "INIT", ...
  std::string link_layer;  // "InfiniBand" or "Ethernet".
  double gigabits = 0;
  int numa_node = -1;
};

// In order of name.
std::vector<RdmaPort> ListRdmaPorts(const std::filesystem::path& sysfs = "/sys");

// The active ports that `wanted` names, each as "mlx5_0" or "mlx5_0:1". If it is empty, the fastest
// that are nearest to the GPU with the PCI address `gpu`, or else to `numa_node`. An error says why
// there is none.
absl::StatusOr<std::vector<RdmaPort>> ChooseRdmaPorts(const std::vector<RdmaPort>& all,
                                                      const std::vector<std::string>& wanted,
                                                      int numa_node, const std::string& gpu = "",
                                                      const std::filesystem::path& sysfs = "/sys");

// Of the CPU that this thread is on.
int CurrentNumaNode();

// How much memory this process may pin; nothing if there is no limit.
std::optional<uint64_t> LockedMemoryLimit();
// With less, UCX's own buffers do not fit, and it may hang.
absl::Status CheckLockedMemory(std::optional<uint64_t> limit);

}  // namespace tensorferry
