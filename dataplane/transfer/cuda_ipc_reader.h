#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "dataplane/transfer/cuda_ipc_grant.h"
#include "dataplane/transport/remote_memory.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {

class Link;

// Reads the GPU memory of a peer on this host, by mapping it and copying on the GPU. It keeps the
// mappings until the peer's CudaIpcExporter ends them. The Link owns it. Used under the engine
// lock.
class CudaIpcReader final : public RemoteReader {
 public:
  explicit CudaIpcReader(Link& link) : link_(link) {}

  MemoryRegistrar* registrar() override { return nullptr; }
  bool Accepts(const Payload& destination, LinkPath& path) override REQUIRES_ENGINE;
  absl::StatusOr<Started> Read(const RemoteBytes& from, DestinationWriter& writer, uint64_t offset,
                               const GrantHold& grant) override REQUIRES_ENGINE;

  bool maps_virtual() const { return Now() >= maps_virtual_from_; }
  // False if the frame is malformed.
  bool OnUnmap(FrameReader& frame) REQUIRES_ENGINE;
  void Close() { imports_.clear(); }

 private:
  using Imports = std::vector<GpuImport>;

  // One grant that is being read.
  struct Reading {
    CudaIpcGrant grant;
    uint64_t offset;  // In the destination.
    GrantHold hold;
    uint64_t done = 0;
    std::map<Gpu*, Imports> imports = {};  // Each has one for each export.
  };

  // Queues the copies of the rest, or waits for the imports that they need.
  absl::StatusOr<Started> Continue(const std::shared_ptr<Reading>& reading,
                                   DestinationWriter& writer) REQUIRES_ENGINE;
  // Empty unless all of them are mapped, and adjoin as they should.
  Imports FindImports(Gpu& gpu, const CudaIpcGrant& grant) const;
  void Import(Gpu& gpu, const std::shared_ptr<Reading>& reading, DestinationWriter& writer)
      REQUIRES_ENGINE;
  Started Refuse(const absl::Status& cause) REQUIRES_ENGINE;

  Link& link_;
  std::map<uint64_t, std::map<Gpu*, GpuImport>> imports_;  // By the peer's id.
  uint64_t unmaps_ = 0;
  Instant maps_virtual_from_;
};

}  // namespace tensorferry
