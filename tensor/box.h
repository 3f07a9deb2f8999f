// Rectangular parts of a tensor, in elements.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/tensor.h"

namespace tensorferry {

// Boxes that meet in one call have the same rank, and lie within a tensor whose size is checked.
struct Box {
  static Box Whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

  int64_t end(size_t dim) const { return offset[dim] + shape[dim]; }
  uint64_t volume() const;
  bool Overlaps(const Box& other) const;
  // `other` may be unchecked.
  bool Contains(const Box& other) const;
  // They must overlap.
  Box Intersect(const Box& other) const;
  // "[0:4, 2:6]".
  std::string ToString() const;

  Dims offset;
  Dims shape;
};

// Takes `cut` out of `boxes`.
void Subtract(std::vector<Box>& boxes, const Box& cut);

// In row-major order, none of more than `max_count` elements. Nothing for an empty box.
std::vector<Box> Split(const Box& box, uint64_t max_count);

// In elements. Those of a row-major tensor if the view has none.
Dims StridesOf(const TensorView& view);

// The `part` of a view that holds `whole`.
TensorView PartOf(const TensorView& view, const Box& whole, const Box& part);

}  // namespace tensorferry
