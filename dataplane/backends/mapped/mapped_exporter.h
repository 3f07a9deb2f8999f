#pragma once

#include <cstdint>
#include <map>

#include "dataplane/engine/progress_engine.h"
#include "dataplane/wire/byte_buffer.h"
#include "dataplane/wire/payload.h"

namespace tensorferry {

class Link;

// The sending side of mapped memory on one link. The peer keeps a block mapped, and so allocated,
// until this says that it has been freed. The Link owns it. Used under the engine lock.
class MappedExporter {
 public:
  explicit MappedExporter(Link& link);

  // How many bytes from `offset` on the next grant could cover; 0 if they are better sent.
  static uint64_t GrantableAt(const Payload& payload, uint64_t offset, bool to_gpu);
  // Appends a RunGrant for the start of such a range, and returns how many bytes it covers. That is
  // 0 if the memory has just been freed.
  uint64_t Grant(const Payload& payload, ByteRange range, ByteBuffer& out) REQUIRES_ENGINE;
  // Grants for a destination with GPU memory count among the link's staged pieces, until the result
  // is dropped.
  bool may_grant_to_gpu() const;
  MemoryOwner CountGrantToGpu(uint64_t size) REQUIRES_ENGINE;
  void Close() REQUIRES_ENGINE;

 private:
  void UnmapFreed() REQUIRES_ENGINE;

  Link& link_;
  std::map<uint64_t, const std::byte*> exported_;  // The blocks' starts, by id.
  ProgressEngine::Timer timer_;
};

}  // namespace tensorferry
