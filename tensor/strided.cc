#include "tensor/strided.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "tensor/cache_hints.h"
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

// Calls copy(address, bytes done so far, length) for each piece of the range.
template <typename Copy>
void StridedBytes::ForEachRun(uint64_t offset, uint64_t length, int64_t shift, Copy copy) const {
  for (uint64_t done = 0; done < length;) {
    const MutableBytes unshifted = RunAt(offset + done);
    const MutableBytes first(unshifted.data() + shift, unshifted.size());
    if (axes_.empty() || first.size() < run_ || length - done < run_) {
      const uint64_t piece = std::min<uint64_t>(first.size(), length - done);
      copy(first.data(), done, piece);
      done += piece;
      continue;
    }
    const StridedAxis inner = axes_[0];
    const uint64_t left_in_row = inner.extent - (offset + done) / run_ % inner.extent;
    const uint64_t count = std::min(left_in_row, (length - done) / run_);
    const auto run_at = [&](uint64_t i) {
      return first.data() + static_cast<int64_t>(i) * inner.stride;
    };
    const auto copy_row = [&](auto run) {
      for (uint64_t i = 0; i < count; ++i) copy(run_at(i), done + i * run, run);
    };
    // A constant length turns each copy into one instruction.
    switch (run_) {
      case 1:
        copy_row(std::integral_constant<size_t, 1>());
        break;
      case 2:
        copy_row(std::integral_constant<size_t, 2>());
        break;
      case 4:
        copy_row(std::integral_constant<size_t, 4>());
        break;
      case 8:
        copy_row(std::integral_constant<size_t, 8>());
        break;
      default:
        const uint64_t ahead = kPrefetchDistance / run_ + 1;
        for (uint64_t i = 0; i < count; ++i) {
          if (i + ahead < left_in_row) Prefetch({run_at(i + ahead), run_});
          copy(run_at(i), done + i * run_, run_);
        }
    }
    done += count * run_;
  }
}

void StridedBytes::Pack(uint64_t offset, MutableBytes to, int64_t shift) const {
  ForEachRun(offset, to.size(), shift, [to](const std::byte* run, uint64_t done, auto length) {
    std::memcpy(to.data() + done, run, length);
  });
}

void StridedBytes::Unpack(uint64_t offset, Bytes from, int64_t shift) const {
  ForEachRun(offset, from.size(), shift, [from](std::byte* run, uint64_t done, auto length) {
    std::memcpy(run, from.data() + done, length);
  });
}

void StridedBytes::Stream(uint64_t offset, Bytes from, int64_t shift) const {
  for (uint64_t done = 0; done < from.size();) {
    const MutableBytes run = RunAt(offset + done);
    const uint64_t length = std::min<uint64_t>(run.size(), from.size() - done);
    StreamingCopy(run.data() + shift, from.data() + done, length);
    done += length;
  }
}

}  // namespace tensorferry
