#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"

#include "devices/gpu.h"
#include "tensor/block_index.h"
#include "tensor/overlap.h"
#include "tensor/strided.h"

namespace tensorferry {

class CastingDestination;

// A range of a tensor's bytes in row-major order.
struct Slice {
  const StridedBytes* tensor;
  uint64_t offset;
  uint64_t length;
  int64_t shift = 0;  // Moves the whole tensor by this many bytes.
};

// Two ranges of a destination that are the same memory, and whose sources must therefore be equal.
struct TiedRanges {
  uint64_t first;
  uint64_t other;
  uint64_t length;
};

// The memory of one message's tensors, addressed as one sequence of bytes. Its operation owns it.
class Payload {
 public:
  // `gpu` is null for host memory.
  void Append(StridedBytes tensor, Gpu* gpu = nullptr) {
    AppendBlocks(std::move(tensor), 0, nullptr, gpu);
  }
  // The blocks with those numbers. `first` is block 0, and each lies `stride` bytes after the last.
  void AppendBlocks(StridedBytes first, int64_t stride, std::shared_ptr<const BlockIndex> index,
                    Gpu* gpu);
  // For a destination: the bytes before the cast. Its runs are those of the staging buffer.
  void AppendCast(std::shared_ptr<CastingDestination> cast);
  // Some of its bytes, as a payload without ties. It must have no blocks and no casts.
  Payload Range(ByteRange range) const;

  uint64_t size() const { return size_; }
  // For a destination that is a part of so many bytes, which together may not fit the caches.
  void set_whole_size(uint64_t bytes) { whole_size_ = bytes; }
  // One that holds a part of it, if any does.
  Gpu* any_gpu() const { return any_gpu_; }

  // Whether the CPU can touch all of it right away.
  bool at_hand() const { return any_gpu_ == nullptr && earlier_work.empty(); }

  // These concern its host memory alone.
  std::vector<MutableBytes> HostExtents() const;
  // Whether a tensor of at least `length` bytes is cut into shorter runs.
  bool HasHostRunsShorterThan(uint64_t length) const;

  // `offset` must be below size().
  Gpu* GpuAt(uint64_t offset) const { return any_gpu_ != nullptr ? PartAt(offset)->gpu : nullptr; }
  // How many bytes from `offset` on are on one device, up to `most`. It stops before a tensor with
  // runs of `long_run` bytes or more.
  uint64_t StretchAt(uint64_t offset, uint64_t most, uint64_t long_run = UINT64_MAX) const;
  // The same, but it stops before a tensor that `accept` refuses. That gets the tensor or its block
  // 0, and the extent of all that the payload has of it.
  uint64_t StretchWhile(uint64_t offset, uint64_t most,
                        absl::FunctionRef<bool(const StridedBytes&, MutableBytes)> accept) const;
  std::vector<Slice> SlicesAt(uint64_t offset, uint64_t length) const;
  Layout LayoutAt(uint64_t offset, uint64_t length) const { return LayoutOf({{{offset, length}}}); }
  Layout LayoutOf(std::span<const ByteRange> ranges) const;
  // The adjacent bytes from `offset` on; empty at the end.
  MutableBytes RunAt(uint64_t offset) const;
  // The first runs of `range`, all on one device. They end before a run that is shorter than
  // `shortest`, except for the range's first, which is taken as it is.
  std::vector<MutableBytes> RunsIn(ByteRange range, uint64_t shortest, size_t max_runs) const;

  // The range must be in host memory. Threads may work on different ranges at once.
  void Pack(uint64_t offset, MutableBytes to) const;
  void Unpack(uint64_t offset, Bytes from) const { UnpackRuns(offset, {&from, 1}); }
  // The same from several runs, end to end. Scattered pages go faster in one call than in many.
  void UnpackRuns(uint64_t offset, std::span<const Bytes> runs) const;
  // In a transposed host tensor, how many bytes from `offset` on one Pack or Unpack needs to be
  // fast: at most StridedBytes::kMaxPreferredPiece, within that tensor. 0 if any length will do.
  uint64_t PreferredPieceAt(uint64_t offset) const;

  // Fails if a tensor in the range has freed or left its memory.
  absl::Status CheckMemory(uint64_t offset, uint64_t length) const {
    return guarded_ ? CheckGuards(offset, length) : absl::OkStatus();
  }
  bool AreSameMemory(const TiedRanges& ranges) const;

  // For a destination. A source in which the ranges differ is refused with `error`.
  void AddTie(TiedRanges ranges, absl::Status error);
  // Checks its tensors as destinations, and adds their ties. `names` has one for each that is not
  // empty.
  absl::Status CheckAsDestination(std::span<const std::string_view> names);
  const std::vector<std::pair<TiedRanges, absl::Status>>& ties() const { return ties_; }
  // Whether a message that came whole may be written to it.
  absl::Status CheckWritable(Bytes message) const {
    return ties_.empty() ? CheckMemory(0, size_) : CheckTiesAndMemory(message);
  }

  // The caller's GPU work that must end before the memory is touched.
  GpuEvents earlier_work;

 private:
  struct Part {
    uint64_t size() const;
    // Whether blocks with consecutive numbers form one run.
    bool blocks_adjoin() const;
    uint64_t typical_run() const;
    MutableBytes Extent() const;
    // It ends with its block at the latest.
    Slice SliceAt(uint64_t offset, uint64_t most) const;
    // Adds the runs of up to `most` blocks, each of which is one run, and returns their size.
    uint64_t AppendWholeBlocks(uint64_t payload_offset, size_t most,
                               std::vector<MutableBytes>& runs) const;
    void PrefetchBlockAfter(uint64_t payload_offset) const;

    uint64_t start;
    StridedBytes bytes;
    Gpu* gpu;
    std::shared_ptr<const BlockIndex> index;  // Null for a plain tensor.
    int64_t block_stride;
    std::shared_ptr<CastingDestination> cast = nullptr;
  };

  absl::Status CheckGuards(uint64_t offset, uint64_t length) const;
  absl::Status CheckTiesAndMemory(Bytes message) const;
  const Part* PartAt(uint64_t offset) const;
  template <typename Visit>
  void ForEachSlice(uint64_t offset, uint64_t length, Visit visit) const;

  absl::InlinedVector<Part, 1> parts_;
  uint64_t size_ = 0;
  uint64_t whole_size_ = 0;
  Gpu* any_gpu_ = nullptr;
  bool guarded_ = false;
  std::vector<std::pair<TiedRanges, absl::Status>> ties_;
};

}  // namespace tensorferry
