#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

// The RemoteReader of a transport that can get from one registered region into another, as RDMA
// does. It lays a RunGrant over the destination and registers that, or stages where it cannot. The
// transport supplies Unpack and Start. Owned and called as any reader is.
class OneSidedReader : public RemoteReader {
 public:
  // The key of a peer's region, ready for use.
  struct RemoteKey {
    virtual ~RemoteKey() = default;
  };

  struct Get {
    uint64_t address;
    RemoteKey* key;
    MutableBytes to;
    const MemoryRegion* region;  // It holds `to`.
  };

  bool Accepts(const Payload& destination, LinkPath& path) override REQUIRES_ENGINE;
  absl::StatusOr<Started> Read(const RemoteBytes& from, DestinationWriter& writer, uint64_t offset,
                               const GrantHold& grant) override REQUIRES_ENGINE;

 private:
  class Reading;

  // Null if the key is malformed.
  virtual std::shared_ptr<RemoteKey> Unpack(std::string_view key) REQUIRES_ENGINE = 0;
  // The gets all read one device's memory, and write one's. Calls `done` once, maybe at once, when
  // none writes any more. If one failed, so has the connection. `done` keeps the keys and regions
  // alive.
  virtual void Start(std::vector<Get> gets, std::function<void()> done) REQUIRES_ENGINE = 0;

  absl::StatusOr<Started> Continue(Reading reading, DestinationWriter& writer) REQUIRES_ENGINE;
  // Adds gets straight into the destination. False if its next bytes cannot be read in place.
  bool PlanInPlace(Reading& reading, DestinationWriter& writer, std::vector<Get>& gets)
      REQUIRES_ENGINE;
  // Reads the next `size` bytes, which belong on one GPU. Where a buffer there fails, it uses the
  // host's.
  absl::StatusOr<Started> ReadThroughStage(const Reading& reading, uint64_t size, Gpu::Place place,
                                           DestinationWriter& writer) REQUIRES_ENGINE;
};

}  // namespace tensorferry
