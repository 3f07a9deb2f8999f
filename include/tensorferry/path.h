// How tensors get from one worker to another.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "tensorferry/export.h"

namespace tensorferry {

enum class Transport : uint8_t {
  kAuto,  // Only as a setting: the fastest that works, link by link.
  kShm,
  kRdma,
  kTcp,
  kLocal,  // Only in a Path: both ends are one worker.
};

// "auto", "shm", "rdma", "tcp" or "local".
TENSORFERRY_API std::string_view NameOf(Transport transport);
TENSORFERRY_API absl::StatusOr<Transport> ParseTransport(std::string_view name);

// Each setting overrides the UCX_* variable that means the same.
struct RdmaOptions {
  // The ports to use as rails, such as "mlx5_0" or "mlx5_0:1". Unset: the fastest active ones on
  // the NUMA node that the worker starts on, up to `rails` of them.
  std::vector<std::string> devices = {};
  int rails = 2;
  std::optional<int> gid_index = {};
  std::optional<int> service_level = {};
  std::optional<int> traffic_class = {};
};

struct Path {
  Transport transport = Transport::kAuto;
  std::string interface = {};        // This end's network interface or RDMA ports, if any.
  std::string fallback_reason = {};  // Why nothing faster is used; empty on the fastest path.
};

}  // namespace tensorferry
