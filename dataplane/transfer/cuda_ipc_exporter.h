#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "dataplane/engine/progress_engine.h"
#include "dataplane/transfer/cuda_ipc_grant.h"
#include "dataplane/wire/frame.h"
#include "dataplane/wire/payload.h"

namespace tensorferry {

class Link;

// Shared by the links whose peers have yet to unmap some memory.
using UnmapHold = std::shared_ptr<Guard<struct UnmapTag>>;

// The sending side of CUDA IPC on one link. Mapping is slow, so the peer keeps an allocation mapped
// until this says that it has been freed or retired. The Link owns it. Used under the engine lock.
class CudaIpcExporter {
 public:
  explicit CudaIpcExporter(Link& link);

  // Grants as much of the payload's GPU memory from `offset` on as the peer can read in place.
  // Nothing if the first tensor is better packed, or cannot be exported. Fails if it is gone.
  absl::StatusOr<std::optional<CudaIpcGrant>> Grant(const Payload& payload, uint64_t offset,
                                                    const PullOptions& options) REQUIRES_ENGINE;
  // For a staging buffer.
  absl::StatusOr<CudaIpcGrant> Grant(Gpu& gpu, Bytes stage) REQUIRES_ENGINE;

  // Has the peer unmap the allocations that hold `extents`, and keeps `hold` until it has.
  void Unmap(const std::vector<MutableBytes>& extents, const UnmapHold& hold) REQUIRES_ENGINE;
  // False if no answer was due.
  bool OnUnmapped(uint64_t number) REQUIRES_ENGINE { return !unanswered_.extract(number).empty(); }
  void Close() REQUIRES_ENGINE;

 private:
  struct Exported {
    Gpu* gpu;
    GpuExport key;
  };
  using Exports = std::map<const std::byte*, Exported>;  // By their ends.

  // Adds the allocations that hold `extent` to the grant.
  absl::Status Add(Gpu& gpu, Bytes extent, bool with_virtual, CudaIpcGrant& grant) REQUIRES_ENGINE;
  // Forgets the exports that overlap `extent`, and appends their ids.
  void Forget(Bytes extent, std::vector<uint64_t>& ids);
  void WriteUnmap(const std::vector<uint64_t>& ids, const UnmapHold& hold) REQUIRES_ENGINE;
  void LookForFreed() REQUIRES_ENGINE;

  Link& link_;
  Exports exports_;
  ProgressEngine::Timer timer_;
  const std::byte* checked_until_ = nullptr;
  uint64_t unmaps_ = 0;
  std::map<uint64_t, UnmapHold> unanswered_;  // By number.
};

}  // namespace tensorferry
