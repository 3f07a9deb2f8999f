#include "tensor/strided.h"

#include <algorithm>

#include "base/status.h"
#include "tensor/dtype.h"
#include "tensor/overlap.h"

namespace tensorferry {

absl::StatusOr<StridedBytes> StridedBytes::From(const TensorView& view, Access access) {
  const auto element = static_cast<int64_t>(SizeOf(view.dtype));
  if (element == 0) return Invalid("unknown dtype ", static_cast<int>(view.dtype));
  StridedBytes result;
  FERRY_ASSIGN_OR_RETURN(result.size_, CheckedByteSize(element, view.shape));
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    return Invalid("the view has ", view.shape.size(), " dimensions but ", view.strides.size(),
                   " strides");
  }
  if (access == Access::kWrite && view.read_only) return Invalid("the destination is read-only");
  result.base_ = static_cast<std::byte*>(view.data);
  result.guard_ = view.guard;
  result.run_ = result.size_;
  if (result.size_ == 0) return result;
  if (view.data == nullptr) return Invalid("the view's data is null");
  if (view.strides.empty()) return result;

  result.run_ = element;
  for (size_t i = view.shape.size(); i-- > 0;) {
    const int64_t extent = view.shape[i];
    if (extent == 1) continue;
    int64_t stride = 0;
    int64_t span = 0;
    if (__builtin_mul_overflow(view.strides[i], element, &stride) ||
        __builtin_mul_overflow(stride, extent, &span)) {
      return Invalid("the stride ", view.strides[i], " is too large");
    }
    if (stride == 0 && access == Access::kWrite) {
      return Invalid("the destination's elements overlap: dimension ", i, " has stride 0");
    }
    auto& axes = result.axes_;
    if (axes.empty() && stride == static_cast<int64_t>(result.run_)) {
      result.run_ *= extent;
    } else if (!axes.empty() &&
               stride == axes.back().stride * static_cast<int64_t>(axes.back().extent)) {
      axes.back().extent *= extent;
    } else {
      axes.push_back({static_cast<uint64_t>(extent), stride});
    }
  }
  if (access == Access::kWrite && !result.axes_.empty() && OverlapsItself(result)) {
    return Invalid("the destination's elements overlap: its strides reach some bytes twice");
  }
  return result;
}

bool StridedBytes::IsSameMemory(const StridedBytes& other) const {
  return base_ == other.base_ && run_ == other.run_ &&
         std::ranges::equal(axes_, other.axes_, [](const StridedAxis& a, const StridedAxis& b) {
           return a.extent == b.extent && a.stride == b.stride;
         });
}

StridedBytes StridedBytes::Repeated(int64_t shift, StridedAxis outer) const {
  StridedBytes result = *this;
  result.base_ += shift;
  result.size_ *= outer.extent;
  if (outer.extent > 1 && size_ > 0) result.axes_.push_back(outer);
  return result;
}

std::vector<StridedBytes> StridedBytes::Range(uint64_t offset, uint64_t length) const {
  std::vector<StridedBytes> pieces;
  for (const uint64_t end = offset + length; offset < end; offset += pieces.back().size_) {
    const MutableBytes run = RunAt(offset);
    StridedBytes& piece = pieces.emplace_back(run.first(std::min(run.size(), end - offset)));
    piece.guard_ = guard_;
    if (piece.size_ < run_) continue;
    // It grows along each axis for as long as it has all of the one before.
    for (const StridedAxis& axis : axes_) {
      const uint64_t left_on_axis = axis.extent - offset / piece.size_ % axis.extent;
      const uint64_t count = std::min(left_on_axis, (end - offset) / piece.size_);
      piece = piece.Repeated(0, {count, axis.stride});
      if (count < axis.extent) break;
    }
  }
  return pieces;
}

MutableBytes StridedBytes::Extent() const {
  std::byte* low = base_;
  std::byte* high = base_ + run_;
  for (const StridedAxis& axis : axes_) {
    (axis.stride < 0 ? low : high) += axis.stride * static_cast<int64_t>(axis.extent - 1);
  }
  return {low, high};
}

MutableBytes StridedBytes::RunAt(uint64_t offset) const {
  if (axes_.empty()) return {base_ + offset, size_ - offset};
  return {base_ + DistanceToByte(offset, run_, axes_.data(), axes_.size()), run_ - offset % run_};
}

}  // namespace tensorferry
