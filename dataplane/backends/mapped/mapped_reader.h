#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "base/clock.h"
#include "dataplane/backends/mapped/mapped_copy.h"
#include "dataplane/backends/mapped/mapped_gpu_writes.h"
#include "dataplane/transport/remote_memory.h"
#include "dataplane/wire/frame.h"
#include "devices/host/mapped_memory.h"

namespace tensorferry {

class Link;

// Reads the mapped memory of a peer on this host. Whoever polls copies a piece at each poll, and
// the copy threads help with large grants. It keeps the mappings until the peer's MappedExporter
// ends them. The Link owns it. Used under the engine lock.
class MappedReader final : public RemoteReader {
 public:
  explicit MappedReader(Link& link) : link_(link) {}

  MemoryRegistrar* registrar() override { return nullptr; }
  bool Accepts(const Payload& destination, LinkPath& path) override REQUIRES_ENGINE;
  absl::StatusOr<Started> Read(const RemoteBytes& from, DestinationWriter& writer, uint64_t offset,
                               const GrantHold& grant) override REQUIRES_ENGINE;

  // False if the frame is malformed.
  bool OnFreed(FrameReader& frame) REQUIRES_ENGINE;
  void Close() REQUIRES_ENGINE;

 private:
  struct Mapping {
    MemoryOwner memory;
    uint64_t size;
  };

  // One grant that is being read.
  struct Reading {
    std::shared_ptr<MappedCopy> copy;
    std::shared_ptr<DestinationWriter> writer;
    GrantHold grant;
  };

  absl::StatusOr<Mapping> MappingOf(const MappedKey& key);
  void ScheduleCopy() REQUIRES_ENGINE;
  void CopyNextPiece() REQUIRES_ENGINE;
  // Drops its grant once the other threads have left it.
  void Finish(Reading reading) REQUIRES_ENGINE;
  void Unmap(std::vector<MemoryOwner> mappings) REQUIRES_ENGINE;

  Link& link_;
  absl::flat_hash_map<uint64_t, Mapping> mappings_;  // By the peer's id.
  // By size class, which take turns as they do at the sender.
  std::map<int, std::deque<Reading>> readings_;
  int last_served_class_ = 0;
  bool copy_scheduled_ = false;
  MappedGpuWrites to_gpu_{link_};
  Instant maps_from_;
};

}  // namespace tensorferry
