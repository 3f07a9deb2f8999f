// Checks whether strided tensors share a byte. The checks are exact, and never touch the memory.
#pragma once

#include <algorithm>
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

// The positions of the first two tensors that share a byte and that `counts` accepts.
std::optional<std::pair<size_t, size_t>> FindOverlap(
    std::span<const StridedBytes> tensors, absl::FunctionRef<bool(size_t, size_t)> counts);

// Memory that a call writes: a tensor, or the blocks `index` of one whose block 0 is `bytes`.
struct Destination {
  std::string_view name;
  const StridedBytes* bytes;
  const BlockIndex* index = nullptr;
  int64_t block_stride = 0;
};

// The positions of two destinations that are exactly the same memory, as tied weights are.
struct Tie {
  size_t first;
  size_t other;
};

// Every call that writes to destinations runs this. It refuses overlaps, but returns ties: the
// caller must make sure that their sources are equal.
absl::StatusOr<std::vector<Tie>> CheckDestinations(std::span<const Destination> destinations);

// The errors for destinations that overlap, and for a tie whose sources differ.
absl::Status OverlapError(std::string_view first, std::string_view other);
absl::Status TieError(std::string_view first, std::string_view other);

// An immutable set of address ranges, to test other ranges against.
class Footprint {
 public:
  explicit Footprint(const std::vector<Bytes>& ranges) {
    for (Bytes range : ranges) {
      if (!range.empty()) ranges_.emplace_back(range.data(), range.data() + range.size());
    }
    std::sort(ranges_.begin(), ranges_.end());
    for (size_t i = 1; i < ranges_.size(); ++i) {
      ranges_[i].second = std::max(ranges_[i].second, ranges_[i - 1].second);
    }
  }

  bool Touches(Bytes other) const {
    const std::byte* end = other.data() + other.size();
    const auto after = std::partition_point(ranges_.begin(), ranges_.end(),
                                            [end](const auto& range) { return range.first < end; });
    return !other.empty() && after != ranges_.begin() && std::prev(after)->second > other.data();
  }

 private:
  // Each start, with the highest end so far.
  std::vector<std::pair<const std::byte*, const std::byte*>> ranges_;
};

template <typename Tensors>
Footprint FootprintOfExtents(const Tensors& tensors) {
  std::vector<Bytes> extents;
  extents.reserve(tensors.size());
  for (const auto& tensor : tensors) extents.emplace_back(tensor.extent);
  return Footprint(extents);
}

}  // namespace tensorferry
