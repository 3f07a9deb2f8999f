// Host memory that other processes of this user can map. Each block is a sealed memfd, which needs
// no /dev/shm, cannot shrink, and can be written only through the mapping that made it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"

#include "base/ownership.h"
#include "tensor/strided.h"

namespace tensorferry {

// Fewer bytes travel as fast in chunks, so a smaller block is not worth a descriptor.
inline constexpr size_t kMinMappedSize = 64 << 10;

// What another process needs to map a block.
struct MappedKey {
  uint64_t id;  // Its process never uses the number again.
  uint64_t size;
  uint64_t inode;  // Tells the block from whatever takes its descriptor later.
  int32_t process;
  int32_t descriptor;
};

struct MappedBlock {
  bool Holds(Bytes bytes) const {
    return bytes.data() >= start && bytes.data() + bytes.size() <= start + key.size;
  }

  const std::byte* start;
  MappedKey key;
};

// get() of the result is the block's address, at the start of a page. A forked child shares it.
// Where the process has no memfd to spare, the block works all the same, but nobody can map it.
absl::StatusOr<MemoryOwner> AllocateMapped(size_t size);

// The block around `address`, if others can map it. Any thread may call it.
std::optional<MappedBlock> FindMapped(const std::byte* address);

// Maps another process's block read-only, and keeps no descriptor. That process need not answer,
// and nothing that it does later can make a read fault. get() of the result is the address.
absl::StatusOr<MemoryOwner> MapReadOnly(const MappedKey& key);

}  // namespace tensorferry
