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

struct RdmaOptions {
  // The ports to use, such as "mlx5_0" or "mlx5_0:1". Every transfer is then spread over all of
  // them. Unset: those in UCX_NET_DEVICES, or else each transfer takes the fastest that reach its
  // peer, and of those the nearest to its memory.
  std::vector<std::string> devices = {};
  // The most ports for one transfer, unless they are named. A link takes the larger of its ends'.
  int rails = 2;
  // Each of these three overrides the UCX_IB_* variable that means the same.
  std::optional<int> gid_index = {};
  std::optional<int> service_level = {};
  std::optional<int> traffic_class = {};
  // Keeps the worker's progress thread on the NUMA node of the port that host memory prefers.
  bool bind_progress = false;
};

struct GpuOptions {
  // By CUDA's numbers. Unset: all that are visible. Empty: none.
  std::optional<std::vector<int>> devices = {};
  // If false, a transfer of GPU memory fails on a link whose GpuPath is kStaged.
  bool allow_staging = true;
};

// How a worker's GPU memory travels on a link.
enum class GpuPath : uint8_t {
  kNone,       // The worker has no GPU.
  kCudaIpc,    // From GPU to GPU within a host.
  kGpuDirect,  // The network card reads and writes it.
  kStaged,     // Through pinned host memory.
};

// "none", "cuda_ipc", "gpudirect" or "staged".
TENSORFERRY_API std::string_view NameOf(GpuPath path);

struct Path {
  Transport transport = Transport::kAuto;
  std::string interface = {};            // This end's network interfaces or RDMA ports, if any.
  std::string fallback_reason = {};      // Why nothing faster is used; empty on the fastest path.
  GpuPath gpu = GpuPath::kNone;          // This end's.
  std::string gpu_fallback_reason = {};  // Why it is kNone or kStaged, or the peer stages.
  // Whether the tensors' bytes are encrypted, which only kTcp can do. kShm and kLocal use no
  // network.
  bool encrypted = false;
};

}  // namespace tensorferry
