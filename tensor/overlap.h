// Whether strided tensors share a byte. It is exact, and never touches their memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "tensor/block_index.h"
#include "tensor/strided.h"

namespace tensorferry {

// Each of these answers yes if the strides are too intricate to decide in about 0.1 s.
bool SharesBytes(const StridedBytes& a, const StridedBytes& b);
bool OverlapsItself(const StridedBytes& tensor);

// The places of the first two tensors that share a byte and that `counts` accepts.
std::optional<std::pair<size_t, size_t>> FindOverlap(
    std::span<const StridedBytes> tensors, absl::FunctionRef<bool(size_t, size_t)> counts);

// Memory that a call writes: a tensor, or the blocks `index` of one whose block 0 is `bytes`.
struct Destination {
  std::string_view name;
  const StridedBytes* bytes;
  const BlockIndex* index = nullptr;
  int64_t block_stride = 0;
};

// Two destinations that are exactly the same memory, by their places.
struct Tie {
  size_t first;
  size_t other;
};

// The check of every call that has destinations. It refuses those that overlap, except ties: the
// caller must make sure that their sources are equal.
absl::StatusOr<std::vector<Tie>> CheckDestinations(std::span<const Destination> destinations);

// The errors for destinations that overlap, and for a tie whose sources differ.
absl::Status OverlapError(std::string_view first, std::string_view other);
absl::Status TieError(std::string_view first, std::string_view other);

}  // namespace tensorferry
