#include "tensor/box_index.h"

#include <algorithm>

namespace tensorferry {
namespace {

constexpr size_t kBoxesInLeaf = 8;

}  // namespace

BoxIndex::BoxIndex(std::vector<const Box*> boxes) : boxes_(std::move(boxes)) {
  for (uint32_t i = 0; i < boxes_.size(); ++i) {
    if (boxes_[i]->volume() > 0) order_.push_back(i);
  }
  Build(0, 0, order_.size());
}

void BoxIndex::Build(size_t node, size_t first, size_t last) {
  if (last - first <= kBoxesInLeaf) return;
  Box bound = *boxes_[order_[first]];
  std::vector<double> extents(bound.shape.size());
  for (size_t i = first; i < last; ++i) {
    const Box& box = *boxes_[order_[i]];
    bound.Enclose(box);
    for (size_t dim = 0; dim < extents.size(); ++dim)
      extents[dim] += static_cast<double>(box.shape[dim]);
  }
  // The cut is across the dimension in which the boxes take the least of their bound.
  for (size_t dim = 0; dim < extents.size(); ++dim)
    extents[dim] /= static_cast<double>(bound.shape[dim]);
  const size_t middle = (first + last) / 2;
  if (!extents.empty()) {
    const size_t dim = std::ranges::min_element(extents) - extents.begin();
    std::ranges::nth_element(&order_[first], &order_[middle], order_.data() + last, {},
                             [&](uint32_t i) { return boxes_[i]->offset[dim]; });
  }
  if (bounds_.size() <= node) bounds_.resize(node + 1);
  bounds_[node] = std::move(bound);
  Build(2 * node + 1, first, middle);
  Build(2 * node + 2, middle, last);
}

void BoxIndex::Search(size_t node, size_t first, size_t last, const Box& box,
                      std::vector<uint32_t>& found) const {
  if (last - first <= kBoxesInLeaf) {
    for (size_t i = first; i < last; ++i) {
      if (boxes_[order_[i]]->Overlaps(box)) found.push_back(order_[i]);
    }
  } else if (bounds_[node].Overlaps(box)) {
    Search(2 * node + 1, first, (first + last) / 2, box, found);
    Search(2 * node + 2, (first + last) / 2, last, box, found);
  }
}

std::vector<uint32_t> BoxIndex::Overlapping(const Box& box) const {
  std::vector<uint32_t> found;
  Search(0, 0, order_.size(), box, found);
  std::ranges::sort(found);
  return found;
}

}  // namespace tensorferry
