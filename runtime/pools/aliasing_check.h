// Keeps a caller in the owner's process from overwriting blocks that the same transfer reads.
#pragma once

#include "runtime/pools/paged_tensor.h"

namespace tensorferry {

// Differs between processes, forked ones too.
uint64_t ProcessIdentity();

// Adds the addresses of the caller's blocks to its request, for CheckNoAliasing.
void DescribeCallersBlocks(const std::vector<PagedTensor>& tensors, const BlockIndex& index,
                           v1::MoveBlocks& move);

// `selected` is what `move` and `index` choose of the pool's `layers`.
absl::Status CheckNoAliasing(const v1::MoveBlocks& move, const std::vector<PagedTensor>& layers,
                             const BlockIndex& index, const Payload& selected);

}  // namespace tensorferry
