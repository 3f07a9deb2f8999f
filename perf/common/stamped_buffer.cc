#include "perf/common/stamped_buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr uint64_t kHugePage = 2 << 20;
constexpr uint64_t kWord = 8;
constexpr uint64_t kStampEvery = 16 << 10;

uint64_t WordAt(uint64_t offset, uint64_t number) {
  return (offset + 1) * 0x9e3779b97f4a7c15 + number * 0x0101010101010101;
}

}  // namespace

absl::StatusOr<StampedBuffer> StampedBuffer::Allocate(uint64_t size, uint64_t block_size) {
  StampedBuffer buffer;
  const uint64_t alignment = size >= kHugePage / 2 ? kHugePage : 64;
  const uint64_t rounded = std::max(alignment, (size + alignment - 1) / alignment * alignment);
  buffer.data_.reset(static_cast<uint8_t*>(std::aligned_alloc(alignment, rounded)));
  if (buffer.data_ == nullptr) {
    return Error(absl::StatusCode::kResourceExhausted, "cannot allocate ", FormatByteSize(size));
  }
  // As NumPy does for large arrays, and ucx_perftest for its buffers.
  if (alignment == kHugePage) madvise(buffer.data_.get(), rounded, MADV_HUGEPAGE);
  buffer.size_ = size;
  buffer.block_size_ = block_size;
  buffer.stamp_every_ = std::gcd(kStampEvery, block_size);
  std::memset(buffer.data_.get(), 0xee, rounded);
  return buffer;
}

std::vector<TensorView> StampedBuffer::PartsFor(Coverage coverage) const {
  if (coverage == Coverage::kEveryByte || size_ <= stamp_every_) return {view()};
  const auto last = static_cast<int64_t>((size_ - 1) / kWord * kWord);
  const auto stride = static_cast<int64_t>(stamp_every_);
  return {TensorView(data_.get(), {(last + stride - 1) / stride, kWord}, {stride, 1}),
          TensorView(data_.get() + last, {static_cast<int64_t>(size_) - last})};
}

// Calls visit(address, expected word, length).
template <typename Visit>
void StampedBuffer::ForEachWord(uint64_t number, Coverage coverage, Visit visit) const {
  if (size_ == 0) return;
  const uint64_t last = (size_ - 1) / kWord * kWord;
  const uint64_t stride = coverage == Coverage::kEveryByte ? kWord : stamp_every_;
  for (uint64_t offset = 0; offset < last; offset += stride) {
    visit(data_.get() + offset, WordAt(offset, number), kWord);
  }
  visit(data_.get() + last, WordAt(last, number), size_ - last);
}

void StampedBuffer::Write(uint64_t number, Coverage coverage) {
  ForEachWord(number, coverage, [](uint8_t* place, uint64_t word, uint64_t length) {
    std::memcpy(place, &word, length);
  });
}

bool StampedBuffer::Holds(uint64_t number, Coverage coverage) const {
  bool intact = true;
  ForEachWord(number, coverage, [&](const uint8_t* place, uint64_t word, uint64_t length) {
    intact &= std::memcmp(place, &word, length) == 0;
  });
  return intact;
}

bool StampedBuffer::HoldsBlocks(uint64_t number, Coverage coverage,
                                const std::vector<int64_t>& from,
                                const std::vector<int64_t>& to) const {
  const uint64_t stride = coverage == Coverage::kEveryByte ? kWord : stamp_every_;
  bool intact = true;
  for (size_t i = 0; i < from.size(); ++i) {
    for (uint64_t within = 0; within < block_size_; within += stride) {
      const uint64_t word = WordAt(from[i] * block_size_ + within, number);
      intact &= std::memcmp(data_.get() + to[i] * block_size_ + within, &word, kWord) == 0;
    }
  }
  return intact;
}

}  // namespace tensorferry
