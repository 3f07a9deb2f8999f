#pragma once

#include <cstdint>
#include <vector>

#include "tensor/box.h"

namespace tensorferry {

// Finds which of many boxes overlap another, without looking at each: a bounding volume hierarchy.
// The boxes have one rank, and must outlive it.
class BoxIndex {
 public:
  explicit BoxIndex(std::vector<const Box*> boxes);

  // Their places in `boxes`, rising.
  std::vector<uint32_t> Overlapping(const Box& box) const;

 private:
  // Node n has the children 2n + 1 and 2n + 2, each with half of its range of `order_`.
  void Build(size_t node, size_t first, size_t last);
  void Search(size_t node, size_t first, size_t last, const Box& box,
              std::vector<uint32_t>& found) const;

  std::vector<const Box*> boxes_;
  std::vector<uint32_t> order_;
  std::vector<Box> bounds_;  // By node, except for leaves.
};

}  // namespace tensorferry
