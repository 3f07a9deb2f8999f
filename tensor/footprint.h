#pragma once

#include <algorithm>
#include <vector>

#include "tensor/strided.h"

namespace tensorferry {

// The addresses that some ranges cover. It never touches the memory.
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
