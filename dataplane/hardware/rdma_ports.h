// This host's RDMA ports, and whether this process can use them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tensorferry {

struct RdmaPort {
  // What keeps this process from using a port, whatever its state.
  enum class Obstacle { kNone, kEfa, kIwarp, kNoDeviceNode, kNoAccess, kNoGid, kNoPartition };

  // As UCX names it: "mlx5_0:1".
  std::string name() const;
  bool active() const { return state == "ACTIVE"; }
  bool ethernet() const { return link_layer == "Ethernet"; }
  bool usable() const { return active() && obstacle == Obstacle::kNone; }
  // Such as "is DOWN", to follow its name. Empty if it is usable.
  std::string WhyUnusable() const;

  std::string device;
  int number = 1;
  std::string state;       // "ACTIVE", "DOWN", "INIT", ...
  std::string link_layer;  // "InfiniBand" or "Ethernet".
  double gigabits = 0;
  int numa_node = -1;
  Obstacle obstacle = Obstacle::kNone;
  std::string device_node;  // "/dev/infiniband/uverbs0"; empty if the kernel offers none.

  // The rest is known only of a usable port.
  // InfiniBand: "fe80000000000000/pkey 0x7fff/sm 0x1". Separate fabrics may still agree in all of
  // that. RoCE: the subnet of its GID, such as "10.1.0.0/24".
  std::string fabric;
  std::string interface;  // RoCE: the network interface of that GID.
  // Set if UCX must be told the GID: it skips a port whose first one is in another namespace.
  std::optional<int> needed_gid_index;
};

// The fabric of every RoCE port that has no address but its link-local one.
inline constexpr char kLinkLocalFabric[] = "fe80::/64";

// In order of name. `gid_index` is the user's choice, which overrides UCX_IB_GID_INDEX. `root`
// holds the host's sys, proc and dev folders.
std::vector<RdmaPort> ListRdmaPorts(std::optional<int> gid_index = {},
                                    const std::filesystem::path& root = "/");

// Reads one port's state anew. `name` is as RdmaPort::name gives it.
bool PortIsActive(const std::string& name, const std::filesystem::path& root = "/");

// The order of ports' names, in which mlx5_9 comes before mlx5_10.
bool PortNameIsBefore(const std::string& a, const std::string& b);

// Of the CPU that this thread is on.
int CurrentNumaNode();

// Whether a forked child gets copies of registered pages. Otherwise they must be kept from it.
bool KernelCopiesPinnedPages();

// How much memory this process may pin; nothing if there is no limit.
std::optional<uint64_t> LockedMemoryLimit();
// With less, UCX's own buffers do not fit, and it may hang.
absl::Status CheckLockedMemory(std::optional<uint64_t> limit);
// Whether the limit leaves no room for a cache of registrations, or for UCX's usual queues.
bool IsTight(std::optional<uint64_t> locked_memory_limit);

}  // namespace tensorferry
