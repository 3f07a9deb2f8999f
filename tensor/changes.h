// The elements in which two versions of a tensor differ. Elements are only bytes here, so every
// dtype is exact. All memory is the host's.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tensor/box.h"
#include "tensor/strided.h"

namespace tensorferry {

// Of a tensor with fewer than 2^32 elements.
struct Changes {
  size_t count() const { return positions.size(); }
  void Resize(size_t count) {
    positions.resize(count);
    flips.resize(count * element_size);
  }

  size_t element_size = 1;               // A power of two, up to 32.
  std::vector<uint32_t> positions = {};  // In row-major order, rising.
  std::vector<std::byte> flips = {};     // For each, the XOR of its two versions.
};

// Calls use.operator()<size>(), so that each element is one load or store.
template <typename Use>
auto WithElementSize(size_t size, Use use) {
  if (size == 1) return use.template operator()<1>();
  if (size == 2) return use.template operator()<2>();
  if (size == 4) return use.template operator()<4>();
  if (size == 8) return use.template operator()<8>();
  if (size == 16) return use.template operator()<16>();
  return use.template operator()<32>();
}

// Nothing if there are more than `max_count`.
std::optional<Changes> FindChanges(Bytes before, Bytes after, size_t element_size,
                                   size_t max_count);

// Turns either version into the other. The positions must lie within the tensor.
void ApplyChanges(const Changes& changes, const StridedBytes& tensor);

// Takes the changes of the box `from`, and returns those that lie in `to`, by their places there.
// The boxes must overlap.
Changes MoveChanges(const Changes& changes, const Box& from, const Box& to);

// Those among `count` elements from number `first` on, by their places in that range.
Changes ChangesInRange(const Changes& changes, uint64_t first, uint64_t count);

// The changes that applying all of these makes. There must be at least one.
Changes CombineChanges(std::vector<Changes> all);

// Turns the BlockChecksums of a tensor of `size` bytes into those that it has after the changes.
void ApplyToChecksums(const Changes& changes, uint64_t size, std::vector<uint64_t>& checksums);

}  // namespace tensorferry
