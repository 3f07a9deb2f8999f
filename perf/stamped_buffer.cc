#include "perf/stamped_buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr uint64_t kHugePage = 2 << 20;
constexpr uint64_t kWord = 8;
constexpr uint64_t kStampEvery = 16 << 10;

}  // namespace

absl::StatusOr<StampedBuffer> StampedBuffer::Allocate(uint64_t size) {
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
  std::memset(buffer.data_.get(), 0xee, rounded);
  return buffer;
}

std::vector<TensorView> StampedBuffer::PartsFor(Coverage coverage) const {
  if (coverage == Coverage::kEveryByte || size_ <= kStampEvery) return {view()};
  const auto last = static_cast<int64_t>((size_ - 1) / kWord * kWord);
  constexpr int64_t kStride = kStampEvery;
  return {TensorView(data_.get(), {(last + kStride - 1) / kStride, kWord}, {kStride, 1}),
          TensorView(data_.get() + last, {static_cast<int64_t>(size_) - last})};
}

// Calls visit(address, expected word, length).
template <typename Visit>
void StampedBuffer::ForEachWord(uint64_t number, Coverage coverage, Visit visit) const {
  if (size_ == 0) return;
  const auto word_at = [number](uint64_t offset) {
    return (offset + 1) * 0x9e3779b97f4a7c15 + number * 0x0101010101010101;
  };
  const uint64_t last = (size_ - 1) / kWord * kWord;
  const uint64_t stride = coverage == Coverage::kEveryByte ? kWord : kStampEvery;
  for (uint64_t offset = 0; offset < last; offset += stride) {
    visit(data_.get() + offset, word_at(offset), kWord);
  }
  visit(data_.get() + last, word_at(last), size_ - last);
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

}  // namespace tensorferry
