#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "tensor/strided.h"

namespace tensorferry {

// Cuts a range of a tensor into pieces that pack quickly and stay in the cache, and calls
// use(offset, scratch) for each, with a buffer of its length. It cuts only between elements if the
// range does.
template <typename Use>
void ForEachScratchPiece(const StridedBytes& tensor, uint64_t offset, uint64_t length, Use use) {
  alignas(kCacheLineBytes) std::array<std::byte, 16 << 10> small;  // NOLINT(*-member-init)
  std::unique_ptr<std::byte[]> large;
  MutableBytes scratch = small;
  for (const uint64_t end = offset + length; offset < end; offset += length) {
    const uint64_t preferred = tensor.PreferredPieceAt(offset);
    length = std::min(end - offset, preferred > 0 ? preferred : small.size());
    if (length > scratch.size()) {
      large = std::make_unique_for_overwrite<std::byte[]>(length);
      scratch = {large.get(), length};
    }
    use(offset, scratch.first(length));
  }
}

}  // namespace tensorferry
