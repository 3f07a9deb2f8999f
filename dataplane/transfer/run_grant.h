#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "dataplane/transport/remote_memory.h"
#include "dataplane/wire/byte_buffer.h"

namespace tensorferry {

// What a read grant says on RDMA: a list of runs of the sender's memory, and the keys of the
// regions that hold them.
struct RunGrant {
  struct Run {
    uint64_t address;
    uint32_t size;
    uint32_t key;  // Its index among the keys.
  };

  static void Write(std::span<const Run> runs,
                    std::span<const std::shared_ptr<MemoryRegion>> regions, ByteBuffer& out);
  // Nothing if it is malformed. The keys point into `from`.
  static std::optional<RunGrant> Parse(const RemoteBytes& from);

  std::vector<Run> runs;
  std::vector<std::string_view> keys;
};

}  // namespace tensorferry
