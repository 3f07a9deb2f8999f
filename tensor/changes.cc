#include "tensor/changes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "tensor/checksum.h"
#include "tensor/kernels/differing_lines.h"

namespace tensorferry {
namespace {

template <size_t kSize>
void XorElement(const std::byte* a, const std::byte* b, std::byte* to) {
  constexpr size_t kWord = std::min(kSize, sizeof(uint64_t));
  for (size_t at = 0; at < kSize; at += kWord) {
    uint64_t x = 0;
    uint64_t y = 0;
    std::memcpy(&x, a + at, kWord);
    std::memcpy(&y, b + at, kWord);
    x ^= y;
    std::memcpy(to + at, &x, kWord);
  }
}

// Adds the changes in whole lines, which begin `start` bytes into the tensor.
template <size_t kSize>
void AddChangesInLines(const std::byte* before, const std::byte* after, size_t size, uint64_t start,
                       std::span<DifferingLine> lines, Changes& changes) {
  constexpr uint64_t kFirstBytes = UINT64_MAX / ((uint64_t{1} << kSize) - 1);
  lines = lines.first(FindDifferingLines(before, after, size, lines.data()));
  size_t next = changes.count();
  changes.Resize(next + lines.size() * kCacheLineBytes / kSize);
  uint32_t* const positions = changes.positions.data();
  std::byte* const flips = changes.flips.data();
  for (auto [mask, offset] : lines) {
    for (size_t shift = 1; shift < kSize; shift *= 2) mask |= mask >> shift;
    for (mask &= kFirstBytes; mask != 0; mask &= mask - 1, ++next) {
      const size_t at = offset + std::countr_zero(mask);
      positions[next] = (start + at) / kSize;
      XorElement<kSize>(before + at, after + at, flips + next * kSize);
    }
  }
  changes.Resize(next);
}

template <size_t kSize>
std::optional<Changes> FindChangesOfSize(Bytes before, Bytes after, size_t max_count) {
  std::array<DifferingLine, 128> lines;  // NOLINT(*-member-init)
  Changes changes{kSize};
  const size_t whole = before.size() / kCacheLineBytes * kCacheLineBytes;
  for (size_t at = 0, length = 0; at < whole && changes.count() <= max_count; at += length) {
    length = std::min(whole - at, lines.size() * kCacheLineBytes);
    AddChangesInLines<kSize>(&before[at], &after[at], length, at, lines, changes);
  }
  std::array<std::array<std::byte, kCacheLineBytes>, 2> rest = {};
  std::ranges::copy(before.subspan(whole), rest[0].begin());
  std::ranges::copy(after.subspan(whole), rest[1].begin());
  AddChangesInLines<kSize>(rest[0].data(), rest[1].data(), kCacheLineBytes, whole, lines, changes);
  if (changes.count() > max_count) return std::nullopt;
  return changes;
}

template <size_t kSize>
void ApplyChangesOfSize(const Changes& changes, const StridedBytes& tensor) {
  // Each address is prefetched this many changes before it is written.
  constexpr size_t kAhead = 32;
  std::array<std::byte*, kAhead> addresses = {};
  const uint32_t* const positions = changes.positions.data();
  const std::byte* const flips = changes.flips.data();
  const size_t count = changes.count();
  MutableBytes run;
  uint64_t run_start = 0;
  for (size_t i = 0; i < count + kAhead; ++i) {
    std::byte*& address = addresses[i % kAhead];
    if (i >= kAhead) XorElement<kSize>(address, flips + (i - kAhead) * kSize, address);
    if (i >= count) continue;
    const uint64_t offset = uint64_t{positions[i]} * kSize;
    if (offset - run_start >= run.size()) run = tensor.RunAt(run_start = offset);
    address = run.data() + (offset - run_start);
    __builtin_prefetch(address, /*for writing=*/1);
  }
}

// Where the row with that number in `from` begins in `to`, if it passes through `to`.
std::optional<int64_t> RowStartIn(const Box& to, const Box& from, uint32_t row) {
  const size_t last = from.shape.size() - 1;
  int64_t start = from.offset[last] - to.offset[last];
  int64_t stride = to.shape[last];
  for (size_t dim = last; dim-- > 0; stride *= to.shape[dim]) {
    const auto extent = static_cast<uint32_t>(from.shape[dim]);
    const int64_t index = from.offset[dim] + (dim == 0 ? row : row % extent) - to.offset[dim];
    if (index < 0 || index >= to.shape[dim]) return std::nullopt;
    start += index * stride;
    row /= extent;
  }
  return start;
}

template <size_t kSize>
Changes MoveChangesOfSize(const Changes& changes, const Box& from, const Box& to) {
  const size_t last = from.shape.size() - 1;
  const auto width = static_cast<uint32_t>(from.shape[last]);
  const int64_t first_column = to.offset[last] - from.offset[last];
  const auto columns = static_cast<uint64_t>(to.shape[last]);
  // Only the changes between the first and the last common element are looked at.
  const Box common = from.Intersect(to);
  uint64_t lowest = 0;
  uint64_t highest = 0;
  for (size_t dim = 0; dim <= last; ++dim) {
    lowest = lowest * from.shape[dim] + (common.offset[dim] - from.offset[dim]);
    highest = highest * from.shape[dim] + (common.end(dim) - 1 - from.offset[dim]);
  }
  size_t i = std::ranges::lower_bound(changes.positions, lowest) - changes.positions.begin();
  const size_t end =
      std::ranges::upper_bound(changes.positions, highest) - changes.positions.begin();
  Changes moved{kSize};
  moved.Resize(end - i);
  size_t next = 0;
  while (i < end) {
    const uint32_t row = changes.positions[i] / width;
    const std::optional<int64_t> start = RowStartIn(to, from, row);
    for (; i < end && changes.positions[i] - row * width < width; ++i) {
      const int64_t column = changes.positions[i] - row * width;
      moved.positions[next] = start.value_or(0) + column;
      std::memcpy(&moved.flips[next * kSize], &changes.flips[i * kSize], kSize);
      next += start && static_cast<uint64_t>(column - first_column) < columns ? 1 : 0;
    }
  }
  moved.Resize(next);
  moved.positions.shrink_to_fit();
  moved.flips.shrink_to_fit();
  return moved;
}

template <size_t kSize>
Changes CombineTwo(Changes a, const Changes& b) {
  if (a.count() == 0 || b.count() == 0 || a.positions.back() < b.positions.front()) {
    a.positions.insert(a.positions.end(), b.positions.begin(), b.positions.end());
    a.flips.insert(a.flips.end(), b.flips.begin(), b.flips.end());
    return a;
  }
  constexpr std::array<std::byte, kSize> kZero = {};
  Changes both{kSize};
  both.Resize(a.count() + b.count());
  size_t next = 0;
  for (size_t i = 0, j = 0; i < a.count() || j < b.count();) {
    const uint64_t in_a = i < a.count() ? a.positions[i] : UINT64_MAX;
    const uint64_t in_b = j < b.count() ? b.positions[j] : UINT64_MAX;
    std::byte* const flip = &both.flips[next * kSize];
    both.positions[next] = std::min(in_a, in_b);
    XorElement<kSize>(in_a <= in_b ? &a.flips[i++ * kSize] : kZero.data(),
                      in_b <= in_a ? &b.flips[j++ * kSize] : kZero.data(), flip);
    next += std::memcmp(flip, kZero.data(), kSize) != 0 ? 1 : 0;
  }
  both.Resize(next);
  return both;
}

}  // namespace

std::optional<Changes> FindChanges(Bytes before, Bytes after, size_t element_size,
                                   size_t max_count) {
  return WithElementSize(element_size, [&]<size_t kSize>() {
    return FindChangesOfSize<kSize>(before, after, max_count);
  });
}

void ApplyChanges(const Changes& changes, const StridedBytes& tensor) {
  WithElementSize(changes.element_size,
                  [&]<size_t kSize>() { ApplyChangesOfSize<kSize>(changes, tensor); });
}

Changes MoveChanges(const Changes& changes, const Box& from, const Box& to) {
  if (from == to) return changes;
  return WithElementSize(changes.element_size, [&]<size_t kSize>() {
    return MoveChangesOfSize<kSize>(changes, from, to);
  });
}

Changes ChangesInRange(const Changes& changes, uint64_t first, uint64_t count) {
  const auto begin = std::ranges::lower_bound(changes.positions, first);
  const auto end = std::ranges::lower_bound(changes.positions, first + count);
  const auto flips_at = [&](auto position) {
    return changes.flips.data() + (position - changes.positions.begin()) * changes.element_size;
  };
  Changes within{changes.element_size, {begin, end}, {flips_at(begin), flips_at(end)}};
  for (uint32_t& position : within.positions) position -= first;
  return within;
}

Changes CombineChanges(std::vector<Changes> all) {
  for (size_t step = 1; step < all.size(); step *= 2) {
    for (size_t i = 0; i + step < all.size(); i += 2 * step) {
      all[i] = WithElementSize(all[i].element_size, [&]<size_t kSize>() {
        return CombineTwo<kSize>(std::move(all[i]), std::exchange(all[i + step], {}));
      });
    }
  }
  return std::move(all[0]);
}

// A CRC is linear: that of A XOR B is that of A, XOR the plain remainder of B.
void ApplyToChecksums(const Changes& changes, uint64_t size, std::vector<uint64_t>& checksums) {
  const size_t element = changes.element_size;
  std::vector<std::byte> flips;
  for (size_t i = 0; i < changes.count();) {
    const uint64_t block = changes.positions[i] * element / kChecksumBlock;
    const uint64_t start = block * kChecksumBlock;
    flips.assign(std::min(size - start, kChecksumBlock), std::byte{0});
    for (; i < changes.count() && changes.positions[i] * element - start < flips.size(); ++i) {
      std::memcpy(&flips[changes.positions[i] * element - start], &changes.flips[i * element],
                  element);
    }
    checksums[block] ^= ~Crc64(flips, UINT64_MAX);
  }
}

}  // namespace tensorferry
