#include "tensor/kernels/element_copy.h"

#include "tensor/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/kernels/element_copy.cc"
#include <hwy/foreach_target.h>

#include "tensor/kernels/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
namespace {

using To = Matrix<std::byte>;
using From = Matrix<const std::byte>;

#if HWY_TARGET != HWY_SCALAR

// Takes every second, third or fourth element. Returns how many it took.
template <typename T>
size_t GatherNear(std::byte* to, const std::byte* from, int64_t stride, size_t count) {
  const hn::ScalableTag<T> d;
  constexpr size_t kLanes = hn::MaxLanes(d);
  constexpr size_t kBytes = kLanes * sizeof(T);
  const auto even = [&](const std::byte* at) HWY_ATTR {
    return hn::ConcatEven(d, LoadBytes(d, at + kBytes), LoadBytes(d, at));
  };
  size_t done = 0;
  // The loads reach up to the next element, so the last is left to the caller.
  for (; done + kLanes < count; done += kLanes, from += kLanes * stride, to += kBytes) {
    if (stride == 2 * sizeof(T)) {
      StoreBytes(even(from), d, to);
    } else if (stride == 4 * sizeof(T)) {
      StoreBytes(hn::ConcatEven(d, even(from + 2 * kBytes), even(from)), d, to);
    } else {
      hn::Vec<decltype(d)> first, second, third;
      hn::LoadInterleaved3(d, reinterpret_cast<const T*>(from), first, second, third);
      StoreBytes(first, d, to);
    }
  }
  return done;
}

// Turns two to four rows into columns that adjoin. Returns how many columns it did.
template <typename T>
size_t InterleaveRows(std::byte* to, From from, size_t rows, size_t columns) {
  const hn::ScalableTag<T> d;
  size_t done = 0;
  for (; done + hn::Lanes(d) <= columns; done += hn::Lanes(d)) {
    const auto row = [&](size_t i) HWY_ATTR { return LoadBytes(d, from.At(i, done)); };
    T* const out = reinterpret_cast<T*>(to) + done * rows;
    if (rows == 2) {
      hn::StoreInterleaved2(row(0), row(1), d, out);
    } else if (rows == 3) {
      hn::StoreInterleaved3(row(0), row(1), row(2), d, out);
    } else {
      hn::StoreInterleaved4(row(0), row(1), row(2), row(3), d, out);
    }
  }
  return done;
}

// Transposes a square whose rows have 16 bytes. Each round of interleaving moves one bit of an
// element's row number into its column number.
template <size_t kElement>
HWY_INLINE void TransposeSquare(std::byte* to, size_t to_stride, const std::byte* from,
                                int64_t from_stride) {
  constexpr size_t kSide = 16 / kElement;
  const hn::Full128<hwy::UnsignedFromSize<std::min<size_t>(kElement, 8)>> d;
  hn::Vec<decltype(d)> rows[kSide];
#pragma GCC unroll 16
  for (size_t i = 0; i < kSide; ++i) {
    rows[i] = LoadBytes(d, from + static_cast<int64_t>(i) * from_stride);
  }
  constexpr int kRounds = std::countr_zero(kSide);
#pragma GCC unroll 4
  for (int round = 0; round < kRounds; ++round) {
    hn::Vec<decltype(d)> mixed[kSide];
#pragma GCC unroll 16
    for (size_t i = 0; i < kSide; ++i) {
      mixed[i] = i % 2 == 0 ? hn::InterleaveLower(d, rows[i / 2], rows[(i + kSide) / 2])
                            : hn::InterleaveUpper(d, rows[i / 2], rows[(i + kSide) / 2]);
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (size_t i = 0; i < kSide; ++i) StoreBytes(rows[i], d, to + i * to_stride);
}

HWY_INLINE void PrefetchLines(const std::byte* first, size_t size) {
  PrefetchLine(first);
  for (size_t at = BytesToNextLine(first + 1) + 1; at < size; at += kCacheLineBytes) {
    PrefetchLine(first + at);
  }
}

// The source's rows and the destination's columns are contiguous, and have 16 bytes or more. Each
// tile goes through a buffer: strides that are powers of two would put all of its lines in one set
// of the cache, which could not hold them until they are complete.
template <size_t kElement>
void TransposeTiles(To to, From from, size_t rows, size_t columns, Stores stores) {
  constexpr size_t kSide = 16 / kElement;
  constexpr size_t kRows = std::min<size_t>(256 / kElement, 128);
  constexpr size_t kColumns = kRows;
  constexpr size_t kPitch = kRows * kElement;
  alignas(kCacheLineBytes) std::byte buffer[kColumns * kPitch];

  struct Tile {
    size_t row, column, rows, columns;
  };
  // A tile or square at the edge moves back over its neighbour, rather than be too small.
  const auto tile_at = [&](size_t row, size_t column) {
    if (row >= rows) return Tile{};
    row = std::min(row, rows - kSide);
    column = std::min(column, columns - kSide);
    return Tile{row, column, std::min(kRows, rows - row), std::min(kColumns, columns - column)};
  };
  for (Tile tile = tile_at(0, 0), next; tile.rows > 0; tile = next) {
    next = tile.column + tile.columns < columns ? tile_at(tile.row, tile.column + tile.columns)
                                                : tile_at(tile.row + tile.rows, 0);
    for (size_t i = 0; i < tile.rows; i += kSide) {
      for (size_t ahead = i; ahead < std::min(i + kSide, next.rows); ++ahead) {
        PrefetchLines(from.At(next.row + ahead, next.column), next.columns * kElement);
      }
      const size_t row = std::min(i, tile.rows - kSide);
      const std::byte* const source = from.At(tile.row + row, tile.column);
      for (size_t j = 0; j < tile.columns; j += kSide) {
        const size_t column = std::min(j, tile.columns - kSide);
        TransposeSquare<kElement>(buffer + column * kPitch + row * kElement, kPitch,
                                  source + column * kElement, from.row_stride);
      }
    }
    for (size_t j = 0; j < tile.columns; ++j) {
      std::byte* const column = to.At(tile.row, tile.column + j);
      if (stores == Stores::kStreaming) {
        if (j < next.columns) {
          const std::byte* const ahead = to.At(next.row, next.column + j);
          const std::byte* const end = ahead + next.rows * kElement;
          if (BytesToNextLine(ahead) != 0) PrefetchLine(ahead);
          if (BytesToNextLine(end) != 0) PrefetchLine(end);
        }
        CopyLines<Stores::kStreaming>(column, buffer + j * kPitch, tile.rows * kElement);
      } else {
        if (j < next.columns) PrefetchLines(to.At(next.row, next.column + j), next.rows * kElement);
        CopyLines<Stores::kCached>(column, buffer + j * kPitch, tile.rows * kElement);
      }
    }
  }
}

template <size_t kElement>
size_t TransposeAs(To to, From from, size_t rows, size_t columns, Stores stores) {
  if constexpr (kElement <= 8) {
    if (rows >= 2 && rows <= 4 && to.column_stride == static_cast<int64_t>(rows * kElement) &&
        reinterpret_cast<uintptr_t>(to.first) % kElement == 0) {
      return InterleaveRows<hwy::UnsignedFromSize<kElement>>(to.first, from, rows, columns);
    }
  }
  if (std::min(rows, columns) * kElement < 16) return 0;
  TransposeTiles<kElement>(to, from, rows, columns, stores);
  return columns;
}

#endif  // HWY_TARGET != HWY_SCALAR

}  // namespace

// These two do what vectors can, and return how many elements or columns that was.

size_t GatherVectors([[maybe_unused]] std::byte* to, [[maybe_unused]] const std::byte* from,
                     [[maybe_unused]] int64_t stride, [[maybe_unused]] size_t count,
                     [[maybe_unused]] size_t element) {
#if HWY_TARGET != HWY_SCALAR
  if (element == 1) return GatherNear<uint8_t>(to, from, stride, count);
  if (element == 2) return GatherNear<uint16_t>(to, from, stride, count);
  if (element == 4) return GatherNear<uint32_t>(to, from, stride, count);
  if (element == 8) return GatherNear<uint64_t>(to, from, stride, count);
#endif
  return 0;
}

size_t TransposeVectors([[maybe_unused]] To to, [[maybe_unused]] From from,
                        [[maybe_unused]] size_t rows, [[maybe_unused]] size_t columns,
                        [[maybe_unused]] size_t element, [[maybe_unused]] Stores stores) {
#if HWY_TARGET != HWY_SCALAR
  if (element == 1) return TransposeAs<1>(to, from, rows, columns, stores);
  if (element == 2) return TransposeAs<2>(to, from, rows, columns, stores);
  if (element == 4) return TransposeAs<4>(to, from, rows, columns, stores);
  if (element == 8) return TransposeAs<8>(to, from, rows, columns, stores);
  if (element == 16) return TransposeAs<16>(to, from, rows, columns, stores);
#endif
  return 0;
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {
namespace {

HWY_EXPORT(GatherVectors);
HWY_EXPORT(TransposeVectors);

// A constant size turns each copy into one instruction.
template <typename Size>
void CopyEach(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
              int64_t first, int64_t count, Size element) {
#pragma GCC unroll 4
  for (int64_t i = first; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, element);
  }
}

template <size_t kSize>
constexpr std::integral_constant<size_t, kSize> kConstant;

}  // namespace

void CopyElements(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                  size_t count, size_t element) {
  const auto size = static_cast<int64_t>(element);
  size_t done = 0;
  if (count > 16 && to_stride == size && reinterpret_cast<uintptr_t>(from) % element == 0 &&
      (from_stride == 2 * size || from_stride == 3 * size || from_stride == 4 * size)) {
    done = HWY_DYNAMIC_DISPATCH(GatherVectors)(to, from, from_stride, count, element);
  }
  const auto copy = [&](auto each) {
    CopyEach(to, to_stride, from, from_stride, static_cast<int64_t>(done),
             static_cast<int64_t>(count), each);
  };
  // clang-format off
  switch (element) {
    case 1: return copy(kConstant<1>);
    case 2: return copy(kConstant<2>);
    case 4: return copy(kConstant<4>);
    case 8: return copy(kConstant<8>);
    case 16: return copy(kConstant<16>);
    default: return copy(element);
  }
  // clang-format on
}

void CopyMatrix(Matrix<std::byte> to, Matrix<const std::byte> from, size_t rows, size_t columns,
                size_t element, Stores stores) {
  const auto swap_axes = [&] {
    to = to.Transposed();
    from = from.Transposed();
    std::swap(rows, columns);
  };
  // From here on, the destination's elements are nearest down a column.
  if (std::abs(to.row_stride) > std::abs(to.column_stride)) swap_axes();
  const auto size = static_cast<int64_t>(element);
  if (to.row_stride == size && from.column_stride == size) {
    const size_t done =
        HWY_DYNAMIC_DISPATCH(TransposeVectors)(to, from, rows, columns, element, stores);
    if (done == columns) return;
    to.first = to.At(0, done);
    from.first = from.At(0, done);
    columns -= done;
  }

  if (rows < 8 && columns > rows) swap_axes();  // Or the inner loop would be too short.
  constexpr size_t kTile = 64;
  const int64_t widest = std::max(std::abs(to.row_stride), std::abs(from.row_stride));
  const size_t tile_rows = widest <= 16 ? 16 * kTile : kTile;
  for (size_t first = 0; first < columns; first += kTile) {
    for (size_t row = 0; row < rows; row += tile_rows) {
      for (size_t column = first; column < std::min(first + kTile, columns); ++column) {
        CopyElements(to.At(row, column), to.row_stride, from.At(row, column), from.row_stride,
                     std::min(tile_rows, rows - row), element);
      }
    }
  }
}

}  // namespace tensorferry
#endif
