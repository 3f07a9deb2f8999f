// Rectangular parts of a tensor, in elements.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/tensor.h"

namespace tensorferry {

// The boxes of one call must have the same rank, and lie within a tensor whose size was checked.
struct Box {
  static Box Whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

  int64_t end(size_t dim) const { return offset[dim] + shape[dim]; }
  uint64_t volume() const;
  bool Overlaps(const Box& other) const;
  // Safe even if `other` comes unchecked from a peer.
  bool Contains(const Box& other) const;
  // The boxes must overlap.
  Box Intersect(const Box& other) const;
  // The volume of their intersection, or 0.
  uint64_t CommonVolume(const Box& other) const;
  // Grows until it contains `other`.
  void Enclose(const Box& other);
  bool operator==(const Box& other) const = default;
  // "[0:4, 2:6]".
  std::string ToString() const;

  Dims offset;
  Dims shape;
};

// Takes `cut` out of `boxes`.
void Subtract(std::vector<Box>& boxes, const Box& cut);

// Splits into boxes of at most `max_count` elements, in row-major order. An empty box gives none.
std::vector<Box> Split(const Box& box, uint64_t max_count);

// The few boxes that hold `count` of the box's elements, from number `first` on in row-major order.
// They are in that order too.
std::vector<Box> BoxesOfRange(const Box& box, uint64_t first, uint64_t count);

// The view's strides in elements; row-major ones if it has none.
Dims StridesOf(const TensorView& view);

// The `part` of a view that holds `whole`.
TensorView PartOf(const TensorView& view, const Box& whole, const Box& part);

}  // namespace tensorferry
