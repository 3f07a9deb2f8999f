// How tensors get from one worker to another.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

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

struct Path {
  Transport transport = Transport::kAuto;
  std::string interface = {};        // This end's network interface, where one is used.
  std::string fallback_reason = {};  // Why nothing faster is used; empty on the fastest path.
};

}  // namespace tensorferry
