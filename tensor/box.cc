#include "tensor/box.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace tensorferry {

uint64_t Box::volume() const {
  uint64_t count = 1;
  for (int64_t extent : shape) count *= extent;
  return count;
}

bool Box::Overlaps(const Box& other) const {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (std::max(offset[dim], other.offset[dim]) >= std::min(end(dim), other.end(dim)))
      return false;
  }
  return true;
}

bool Box::Contains(const Box& other) const {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (other.offset[dim] < offset[dim] || other.shape[dim] < 0 ||
        other.shape[dim] > end(dim) - other.offset[dim]) {
      return false;
    }
  }
  return true;
}

Box Box::Intersect(const Box& other) const {
  Box common = *this;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    common.offset[dim] = std::max(offset[dim], other.offset[dim]);
    common.shape[dim] = std::min(end(dim), other.end(dim)) - common.offset[dim];
  }
  return common;
}

uint64_t Box::CommonVolume(const Box& other) const {
  uint64_t count = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    count *= std::max<int64_t>(
        std::min(end(dim), other.end(dim)) - std::max(offset[dim], other.offset[dim]), 0);
  }
  return count;
}

void Box::Enclose(const Box& other) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const int64_t last = std::max(end(dim), other.end(dim));
    offset[dim] = std::min(offset[dim], other.offset[dim]);
    shape[dim] = last - offset[dim];
  }
}

std::string Box::ToString() const {
  std::string text = "[";
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    absl::StrAppend(&text, dim == 0 ? "" : ", ", offset[dim], ":", end(dim));
  }
  return text + "]";
}

void Subtract(std::vector<Box>& boxes, const Box& cut) {
  for (size_t i = boxes.size(); i-- > 0;) {
    if (!boxes[i].Overlaps(cut)) continue;
    std::swap(boxes[i], boxes.back());
    Box rest = std::move(boxes.back());
    boxes.pop_back();
    for (size_t dim = 0; dim < rest.shape.size(); ++dim) {
      if (const int64_t before = cut.offset[dim] - rest.offset[dim]; before > 0) {
        boxes.emplace_back(rest).shape[dim] = before;
        rest.offset[dim] += before;
        rest.shape[dim] -= before;
      }
      if (const int64_t after = rest.end(dim) - cut.end(dim); after > 0) {
        boxes.emplace_back(rest).shape[dim] = after;
        boxes.back().offset[dim] = cut.end(dim);
        rest.shape[dim] -= after;
      }
    }
  }
}

std::vector<Box> Split(const Box& box, uint64_t max_count) {
  if (box.volume() == 0) return {};
  std::vector<Box> parts = {box};
  uint64_t inner = box.volume();
  for (size_t dim = 0; inner > max_count; ++dim) {
    inner /= box.shape[dim];
    const auto step = static_cast<int64_t>(std::max<uint64_t>(max_count / inner, 1));
    for (const Box& outer : std::exchange(parts, {})) {
      for (int64_t start = box.offset[dim]; start < box.end(dim); start += step) {
        parts.emplace_back(outer).offset[dim] = start;
        parts.back().shape[dim] = std::min(step, box.end(dim) - start);
      }
    }
  }
  return parts;
}

std::vector<Box> BoxesOfRange(const Box& box, uint64_t first, uint64_t count) {
  std::vector<Box> boxes;
  while (count > 0) {
    // The largest box that begins at `first`: whole in its inner dimensions, and cut in the next.
    Box& next = boxes.emplace_back(box);
    uint64_t index = first;
    uint64_t volume = 1;
    bool whole = true;
    for (size_t dim = box.shape.size(); dim-- > 0; index /= box.shape[dim]) {
      const uint64_t start = index % box.shape[dim];
      const uint64_t extent = whole ? std::min(box.shape[dim] - start, count / volume) : 1;
      next.offset[dim] += static_cast<int64_t>(start);
      next.shape[dim] = static_cast<int64_t>(extent);
      whole = whole && next.shape[dim] == box.shape[dim];
      volume *= extent;
    }
    first += volume;
    count -= volume;
  }
  return boxes;
}

Dims StridesOf(const TensorView& view) {
  if (!view.strides.empty()) return view.strides;
  Dims strides(view.shape.size());
  uint64_t stride = 1;  // May wrap, but only if the tensor is empty.
  for (size_t dim = strides.size(); dim-- > 0; stride *= view.shape[dim]) {
    strides[dim] = static_cast<int64_t>(stride);
  }
  return strides;
}

TensorView PartOf(const TensorView& view, const Box& whole, const Box& part) {
  TensorView result = view;
  result.shape = part.shape;
  result.strides = StridesOf(view);
  if (part.volume() == 0) return result;
  int64_t distance = 0;
  for (size_t dim = 0; dim < part.shape.size(); ++dim) {
    distance += (part.offset[dim] - whole.offset[dim]) * result.strides[dim];
  }
  result.data =
      static_cast<std::byte*>(view.data) + distance * static_cast<int64_t>(SizeOf(view.dtype));
  return result;
}

}  // namespace tensorferry
