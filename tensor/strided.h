// Copies between a strided tensor and its bytes in row-major order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"

#include "tensor/cache_hints.h"
#include "tensor/strided_index.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

enum class Access { kRead, kWrite };

// A validated TensorView, reduced to equal runs of contiguous bytes along as few axes as possible.
// It is a plain value, and does not own the memory.
class StridedBytes {
 public:
  StridedBytes() = default;
  explicit StridedBytes(MutableBytes run) : base_(run.data()), size_(run.size()), run_(size_) {}
  static absl::StatusOr<StridedBytes> From(const TensorView& view, Access access);

  uint64_t size() const { return size_; }
  std::byte* base() const { return base_; }
  uint64_t run_size() const { return run_; }
  std::span<const StridedAxis> axes() const { return {axes_.data(), axes_.size()}; }
  const internal::MemoryGuard* guard() const { return guard_; }
  // Whether both have the same bytes in the same order.
  bool IsSameMemory(const StridedBytes& other) const;
  // This tensor, moved by `shift` bytes and repeated along one more axis.
  StridedBytes Repeated(int64_t shift, StridedAxis outer) const;
  // The tensors that together hold these of its bytes, in order: at most two for each axis, and
  // one.
  std::vector<StridedBytes> Range(uint64_t offset, uint64_t length) const;
  // From its lowest address to its highest, gaps included.
  MutableBytes Extent() const;
  // The adjacent bytes from `offset` to the end of their run.
  MutableBytes RunAt(uint64_t offset) const;

  // Pack copies row-major bytes out of the tensor, and Unpack into it. The range must lie within
  // size(), and may cut through elements. `shift` moves the whole tensor by that many bytes.
  // Threads may work on different ranges at once. Streaming stores are used only where they pay.
  void Pack(uint64_t offset, MutableBytes to, int64_t shift = 0,
            Stores stores = Stores::kCached) const;
  void Unpack(uint64_t offset, Bytes from, int64_t shift = 0,
              Stores stores = Stores::kCached) const;
  // Whether they stream whole runs. In shorter ones, too many lines are partial.
  bool Streams(Stores stores) const { return stores == Stores::kStreaming && run_ >= 2048; }
  // In a transposed tensor, each cache line has elements of several rows. This is how many bytes
  // from `offset` on one Pack or Unpack needs to use whole lines: at most kMaxPreferredPiece, or 0
  // if the length does not matter.
  uint64_t PreferredPieceAt(uint64_t offset) const;
  static constexpr uint64_t kMaxPreferredPiece = 2 << 20;

 private:
  std::byte* base_ = nullptr;
  uint64_t size_ = 0;
  uint64_t run_ = 0;
  const internal::MemoryGuard* guard_ = nullptr;
  absl::InlinedVector<StridedAxis, 2> axes_;  // Innermost first.
};

}  // namespace tensorferry
