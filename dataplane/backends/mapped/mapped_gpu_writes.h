#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "dataplane/backends/mapped/mapped_copy.h"
#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

class Link;

// Takes mapped runs to destinations with GPU memory, a piece at each poll, through the staging
// buffers that chunks take too. It waits while the link has too many of those. The MappedReader
// owns it. Used under the engine lock.
class MappedGpuWrites {
 public:
  explicit MappedGpuWrites(Link& link) : link_(link) {}

  void Add(MappedRuns source, DestinationWriter& writer, uint64_t offset, GrantHold grant)
      REQUIRES_ENGINE;
  void Clear() REQUIRES_ENGINE { writes_.clear(); }

 private:
  struct Write {
    MappedRuns source;
    std::shared_ptr<DestinationWriter> writer;
    std::shared_ptr<MemoryGate> gate;  // Closed once the bytes are not wanted.
    GrantHold grant;
    uint64_t offset;
    size_t next_run = 0;
  };

  void Schedule() REQUIRES_ENGINE;
  // Drops the writes that are not wanted, and says whether there is no reason to wait.
  bool MayContinue() REQUIRES_ENGINE;
  // Returns whether that was its last.
  static bool WritePiece(Write& write) REQUIRES_ENGINE;

  Link& link_;
  std::deque<Write> writes_;
  bool scheduled_ = false;
};

}  // namespace tensorferry
