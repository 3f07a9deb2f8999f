#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "dataplane/transport/remote_memory.h"
#include "dataplane/wire/byte_buffer.h"

namespace tensorferry {

// What a read grant says on RDMA and for mapped memory: a list of runs of the sender's memory, and
// the keys of the regions or blocks that hold them.
struct RunGrant {
  struct Run {
    uint64_t address;  // In mapped memory, counted from the start of its block.
    uint32_t size;
    uint32_t key;  // Its index among the keys.
  };

  void AppendTo(ByteBuffer& out) const;
  // Nothing if it is malformed. The keys point into `from`.
  static std::optional<RunGrant> Parse(const RemoteBytes& from);

  std::vector<Run> runs;
  std::vector<std::string_view> keys;
};

}  // namespace tensorferry
