// StridedBytes' copies: cuts a range into runs, rows and bands of rows, for the kernels.
#include <algorithm>
#include <cstring>
#include <optional>

#include "tensor/kernels/element_copy.h"
#include "tensor/strided.h"

namespace tensorferry {
namespace {

// An outer axis along which the runs lie closer than along the innermost, and share cache lines. A
// row is all the bytes at one position on it, and a band is several rows.
struct Transposition {
  size_t axis;
  uint64_t row_size;
};

std::optional<Transposition> TranspositionOf(const StridedBytes& tensor) {
  const std::span<const StridedAxis> axes = tensor.axes();
  if (axes.size() < 2) return std::nullopt;
  std::optional<Transposition> found;
  int64_t closest = std::min<int64_t>(std::abs(axes[0].stride), kCacheLineBytes);
  uint64_t row_size = tensor.run_size();
  for (size_t i = 1; i < axes.size(); ++i) {
    row_size *= axes[i - 1].extent;
    if (axes[i].stride == 0 || std::abs(axes[i].stride) >= closest) continue;
    closest = std::abs(axes[i].stride);
    found = {i, row_size};
  }
  return found;
}

// Copies between a range of a tensor and the same bytes packed. The tensor is accessed as given.
template <Access kAccess>
class Packer {
 public:
  static constexpr bool kPacks = kAccess == Access::kRead;
  using Packed = std::conditional_t<kPacks, std::byte, const std::byte>;

  Packer(const StridedBytes& tensor, uint64_t offset, std::span<Packed> packed, int64_t shift,
         Stores stores)
      : tensor_(tensor),
        run_(tensor.run_size()),
        offset_(offset),
        end_(offset + packed.size()),
        packed_(packed.data()),
        shift_(shift),
        stores_(stores) {}

  void Copy() {
    if (const std::optional<Transposition> transposition = TranspositionOf(tensor_)) {
      const uint64_t row = transposition->row_size;
      CopyRunsUpTo(std::min(end_, (offset_ + row - 1) / row * row));
      while (end_ - offset_ >= 2 * row) CopyBand(*transposition);
    }
    CopyRunsUpTo(end_);
  }

 private:
  std::byte* AddressOf(uint64_t offset) const { return tensor_.RunAt(offset).data() + shift_; }

  void Advance(uint64_t length) {
    offset_ += length;
    packed_ += length;
  }

  void CopyBand(const Transposition& transposition) {
    const uint64_t row = transposition.row_size;
    const StridedAxis down = tensor_.axes()[transposition.axis];
    const StridedAxis across = tensor_.axes()[0];
    const uint64_t rows =
        std::min((end_ - offset_) / row, down.extent - offset_ / row % down.extent);
    // One matrix for each position on the axes between those two.
    for (uint64_t at = 0; at < row; at += across.extent * run_) {
      const Matrix<Packed> packed{packed_ + at, static_cast<int64_t>(row),
                                  static_cast<int64_t>(run_)};
      std::byte* const first = AddressOf(offset_ + at);
      if constexpr (kPacks) {
        CopyMatrix(packed, {first, down.stride, across.stride}, rows, across.extent, run_, stores_);
      } else {
        CopyMatrix({first, down.stride, across.stride}, packed, rows, across.extent, run_, stores_);
      }
    }
    Advance(rows * row);
  }

  void CopyRunsUpTo(uint64_t end) {
    while (offset_ < end) {
      const MutableBytes run = tensor_.RunAt(offset_);
      std::byte* const first = run.data() + shift_;
      if (tensor_.axes().empty() || run.size() < run_ || end - offset_ < run_) {
        CopyRun(first, std::min<uint64_t>(run.size(), end - offset_));
      } else {
        const StridedAxis axis = tensor_.axes()[0];
        const uint64_t left = axis.extent - offset_ / run_ % axis.extent;
        CopyRuns(first, axis.stride, std::min(left, (end - offset_) / run_), left);
      }
    }
  }

  // The first `count` of `left` whole runs along the innermost axis.
  void CopyRuns(std::byte* first, int64_t stride, uint64_t count, uint64_t left) {
    if (run_ <= 16) {
      const auto size = static_cast<int64_t>(run_);
      if constexpr (kPacks) {
        CopyElements(packed_, size, first, stride, count, run_);
      } else {
        CopyElements(first, stride, packed_, size, count, run_);
      }
      return Advance(count * run_);
    }
    const auto run_at = [&](uint64_t i) {
      return i < left ? MutableBytes(first + static_cast<int64_t>(i) * stride, run_)
                      : MutableBytes();
    };
    const uint64_t ahead = kPrefetchDistance / run_ + 1;
    for (uint64_t i = 0; i < count; ++i) {
      if (!tensor_.Streams(stores_)) Prefetch(run_at(i + ahead));
      CopyRun(run_at(i).data(), run_);
    }
  }

  void CopyRun(std::byte* run, uint64_t length) {
    StreamingCopier::Copy copy{run, packed_, length};
    if constexpr (kPacks) copy = {packed_, run, length};
    if (tensor_.Streams(stores_)) {
      streaming_.Add(copy);
    } else {
      std::memcpy(copy.to, copy.from, length);
    }
    Advance(length);
  }

  const StridedBytes& tensor_;
  const uint64_t run_;
  uint64_t offset_;
  const uint64_t end_;
  Packed* packed_;  // Where the byte at `offset_` is.
  const int64_t shift_;
  const Stores stores_;
  StreamingCopier streaming_;
};

}  // namespace

void StridedBytes::Pack(uint64_t offset, MutableBytes to, int64_t shift, Stores stores) const {
  Packer<Access::kRead>(*this, offset, to, shift, stores).Copy();
}

void StridedBytes::Unpack(uint64_t offset, Bytes from, int64_t shift, Stores stores) const {
  Packer<Access::kWrite>(*this, offset, from, shift, stores).Copy();
}

uint64_t StridedBytes::PreferredPieceAt(uint64_t offset) const {
  // A band this many bytes thick spends little on finding each page, and on lines that it shares.
  constexpr uint64_t kThickness = 256;
  constexpr uint64_t kSmallBand = 8 << 10;  // Any piece holds several.
  constexpr uint64_t kFitsInCache = 256 << 10;

  const std::optional<Transposition> transposition = TranspositionOf(*this);
  if (!transposition) return 0;
  const uint64_t row = transposition->row_size;
  const StridedAxis down = axes_[transposition->axis];
  const uint64_t step = std::abs(down.stride);
  uint64_t rows = std::min(kThickness / step, down.extent);
  if (rows * row <= kSmallBand || row > kMaxPreferredPiece / 2) return 0;
  while (rows * row > kMaxPreferredPiece) rows /= 2;
  rows *= std::max<uint64_t>(kFitsInCache / (rows * row), 1);

  const uint64_t first_row = offset / row;
  const uint64_t left = down.extent - first_row % down.extent;
  if (rows >= left) {
    rows = left + (rows - left) / down.extent * down.extent;  // Whole matrices of a batch.
  } else if (down.stride > 0 && rows * step > kCacheLineBytes) {
    // The next band then begins a line.
    const std::byte* end = RunAt((first_row + rows) * row).data();
    rows -= reinterpret_cast<uintptr_t>(end) % kCacheLineBytes / step;
  }
  return std::min((first_row + rows) * row, size_) - offset;
}

}  // namespace tensorferry
