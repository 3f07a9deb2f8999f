#pragma once

#include <functional>
#include <memory>

#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

// The RemoteReader of a transport that can get from one registered region into another, as RDMA
// does. It registers the destination, or stages where that fails; the transport supplies Get. Owned
// and called as any reader is.
class OneSidedReader : public RemoteReader {
 public:
  bool Accepts(const Payload& destination, LinkPath& path) override REQUIRES_ENGINE;
  absl::StatusOr<Started> Read(const RemoteBytes& from, DestinationWriter& writer, uint64_t offset,
                               const GrantHold& grant) override REQUIRES_ENGINE;

 private:
  // Reads the start of `from` into `to`, which lies in `region`. Calls `done` once, maybe at once,
  // when `to` is no longer written. If the read failed, so has the connection.
  virtual void Get(const RemoteBytes& from, MutableBytes to, std::shared_ptr<MemoryRegion> region,
                   std::function<void()> done) REQUIRES_ENGINE = 0;

  // Returns how many bytes it has begun to read: 0 if it cannot.
  uint64_t ReadInPlace(const RemoteBytes& from, DestinationWriter& writer, uint64_t offset,
                       const GrantHold& grant) REQUIRES_ENGINE;
  // Reads all of `from`, which belongs on one GPU. Where a buffer there fails, it uses the host's.
  absl::StatusOr<Started> ReadThroughStage(const RemoteBytes& from, Gpu::Place place,
                                           DestinationWriter& writer, uint64_t offset,
                                           const GrantHold& grant) REQUIRES_ENGINE;
};

}  // namespace tensorferry
