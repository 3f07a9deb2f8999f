#include <thread>

#include "dataplane/wire/payload.h"
#include "tensor/cache_hints.h"
#include "tensor/strided.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"
#include "tests/unit/kernels/instruction_sets.h"

namespace tensorferry {
namespace {

constexpr std::array kOfEachSize = {DType::kUInt8,   DType::kFloat16,    DType::kFloat32,
                                    DType::kFloat64, DType::kComplex128, DType::kComplex256};

// A view whose memory ends with its last element, so that a sanitizer sees any access beyond.
struct ExactView {
  ExactView(DType dtype, const Dims& shape, const Dims& strides, size_t misalignment = 0) {
    const auto size = static_cast<int64_t>(SizeOf(dtype));
    places = {0};
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      for (const int64_t outer : std::exchange(places, {})) {
        for (int64_t i = 0; i < shape[axis]; ++i)
          places.push_back(outer + i * strides[axis] * size);
      }
    }
    const int64_t first = static_cast<int64_t>(misalignment) - std::ranges::min(places);
    for (int64_t& place : places) place += first;
    memory = Pattern(std::ranges::max(places) + size, 1);
    element = size;
    bytes = Must(StridedBytes::From({&memory[first], dtype, shape, strides}, Access::kRead));
  }

  uint8_t& ByteAt(Data& in, size_t offset) const {
    return in[places[offset / element] + offset % element];
  }

  // Packs and unpacks one range, and checks every byte in and around it.
  void Check(size_t offset, size_t length, Stores stores) {
    Data packed(length + 128);
    Data expected_packed = packed;
    Data expected_memory = memory;
    const Data replacement = Pattern(length, offset + 2);
    for (size_t i = 0; i < length; ++i) {
      expected_packed[64 + i] = std::exchange(ByteAt(expected_memory, offset + i), replacement[i]);
    }
    bytes.Pack(offset, std::as_writable_bytes(std::span(packed).subspan(64, length)), 0, stores);
    bytes.Unpack(offset, std::as_bytes(std::span(replacement)), 0, stores);
    EndStreaming();
    ASSERT_TRUE(packed == expected_packed) << offset << "+" << length;
    ASSERT_TRUE(memory == expected_memory) << offset << "+" << length;
  }

  void CheckWholeAndCut(std::mt19937& random) {
    const Stores stores = random() % 2 == 0 ? Stores::kCached : Stores::kStreaming;
    Check(0, bytes.size(), stores);
    const size_t offset = random() % bytes.size();
    Check(offset, random() % (bytes.size() - offset + 1), stores);
  }

  Data memory;
  std::vector<int64_t> places;  // Of the elements, in row-major order.
  size_t element;
  StridedBytes bytes;
};

FERRY_ON_EACH_INSTRUCTION_SET(Packing);

TEST_P(Packing, TransposesAroundTheSidesOfSquaresAndTiles) {
  std::mt19937 random(1);
  for (const DType dtype : kOfEachSize) {
    const auto tile = std::min<int64_t>(256 / static_cast<int64_t>(SizeOf(dtype)), 128);
    for (const int64_t rows : Dims{2, 3, 4, 5, 16, 17, tile, tile + 1, 2 * tile - 1}) {
      for (const int64_t columns : Dims{2, 3, 4, 19, tile + 3}) {
        SCOPED_TRACE(absl::StrCat(SizeOf(dtype), " bytes, ", rows, " by ", columns));
        ExactView(dtype, {rows, columns}, {1, rows}, random() % 4 == 0 ? 1 : 0)
            .CheckWholeAndCut(random);
      }
    }
  }
}

TEST_P(Packing, PermutesAnyAxesWithGapsAndBackwards) {
  std::mt19937 random(2);
  for (int round = 0; round < 150; ++round) {
    SCOPED_TRACE(round);
    Dims shape(2 + random() % 4);
    for (size_t i = 0; i < shape.size(); ++i) {
      shape[i] = 1 + static_cast<int64_t>(random() % (i < 2 ? 40 : 4));
    }
    std::shuffle(shape.begin(), shape.end(), random);
    const RandomLayout layout(random, kOfEachSize[round % kOfEachSize.size()], shape);
    ExactView(layout.view.dtype, shape, layout.view.strides).CheckWholeAndCut(random);
  }
}

TEST_P(Packing, GathersAndScattersAtConstantStrides) {
  std::mt19937 random(3);
  for (const DType dtype : kOfEachSize) {
    for (const int64_t stride : {-2, -1, 2, 3, 4, 5, 100}) {
      for (const int64_t count : {17, 64, 65, 128, 201}) {
        SCOPED_TRACE(absl::StrCat(SizeOf(dtype), " bytes, ", count, " at ", stride));
        ExactView(dtype, {count}, {stride}, count % 2).CheckWholeAndCut(random);
      }
    }
  }
}

TEST_P(Packing, StreamsLongRuns) {
  std::mt19937 random(4);
  for (const int64_t run : {2048, 4096, 9001}) {
    ExactView view(DType::kUInt8, {5, run}, {run + 77, 1});
    view.Check(0, view.bytes.size(), Stores::kStreaming);
    view.Check(random() % run, 3 * run, Stores::kStreaming);
  }
}

TEST_P(Packing, StreamingCopierCopiesExactlyItsBytesAtEveryAlignment) {
  constexpr std::array<size_t, 12> kSizes = {0,   1,   63,   64,   65,   127,
                                             128, 200, 4096, 4160, 8500, 40'000};
  constexpr size_t kRoom = 2 << 20;
  const Data from = Pattern(kRoom, 1);
  std::mt19937 random(1);
  for (size_t start = 0; start < 64; ++start) {
    Data to(kRoom);
    Data expected(kRoom);
    {
      StreamingCopier copier;
      size_t at = start;
      for (size_t count = 1 + 3 * start; count > 0; --count) {
        const size_t size = kSizes[random() % kSizes.size()];
        const uint8_t* source = &from[random() % (kRoom - size)];
        std::copy_n(source, size, &expected.at(at));
        copier.Add({reinterpret_cast<std::byte*>(&to[at]),
                    reinterpret_cast<const std::byte*>(source), size});
        at += size + random() % 3;
      }
    }
    EndStreaming();
    ASSERT_TRUE(to == expected) << start;
  }
}

TEST(Transposed, ThreadsUnpackRangesThatShareCacheLines) {
  ExactView view(DType::kFloat16, {300, 200}, {1, 300});
  const Data packed = Pattern(view.bytes.size(), 5);
  Data expected = view.memory;
  for (size_t i = 0; i < packed.size(); ++i) view.ByteAt(expected, i) = packed[i];
  constexpr size_t kPiece = 20'001;
  std::vector<std::jthread> threads;
  for (size_t offset = 0; offset < packed.size(); offset += kPiece) {
    threads.emplace_back([&, offset] {
      const Bytes rest = std::as_bytes(std::span(packed)).subspan(offset);
      view.bytes.Unpack(offset, rest.first(std::min(kPiece, rest.size())), 0, Stores::kStreaming);
      EndStreaming();
    });
  }
  threads.clear();
  EXPECT_TRUE(view.memory == expected);
}

// Only addresses are computed, so the tensors need no memory.
Payload PayloadOfFloats(const Dims& shape, const Dims& strides, size_t first = 0) {
  alignas(kCacheLineBytes) static std::array<float, 16> line;
  Payload payload;
  payload.Append(Must(StridedBytes::From({&line[first], shape, strides}, Access::kRead)));
  return payload;
}

TEST(Transposed, PrefersBandsThatEndOnACacheLine) {
  constexpr uint64_t kRow = 4096 * sizeof(float);
  EXPECT_EQ(PayloadOfFloats({4096, 4096}, {1, 4096}).PreferredPieceAt(0), 64 * kRow);
  EXPECT_EQ(PayloadOfFloats({4096, 4096}, {1, 4096}).PreferredPieceAt(kRow + 1), 63 * kRow - 1);
  EXPECT_EQ(PayloadOfFloats({4096, 4096}, {1, 4096}, 4).PreferredPieceAt(0), 60 * kRow);
}

TEST(Transposed, PrefersNoLengthWhereNoneHelps) {
  EXPECT_EQ(PayloadOfFloats({4096, 4096}, {}).PreferredPieceAt(0), 0);
  EXPECT_EQ(PayloadOfFloats({4096, 100}, {4096, 2}).PreferredPieceAt(0), 0);
  EXPECT_EQ(PayloadOfFloats({4096, 4096}, {0, 2}).PreferredPieceAt(0), 0);
  EXPECT_EQ(PayloadOfFloats({4096, 8, 8}, {64, 1, 8}).PreferredPieceAt(0), 0);
  EXPECT_EQ(PayloadOfFloats({8, 1 << 20}, {1, 8}).PreferredPieceAt(0), 0);
}

TEST(Transposed, PreferredPiecesAreBoundedAndEndWithTheTensor) {
  std::mt19937 random(6);
  for (int round = 0; round < 200; ++round) {
    const auto rows = 40 + static_cast<int64_t>(random() % 500);
    const auto columns = 100 + static_cast<int64_t>(random() % (1 << (5 + round % 13)));
    Payload payload = PayloadOfFloats({3, rows, columns}, {rows * columns, 1, rows}, round % 16);
    const uint64_t end = payload.size();
    std::array<std::byte, 8> next{};
    payload.Append(StridedBytes(next));
    uint64_t offset = random() % end;
    while (const uint64_t piece = payload.PreferredPieceAt(offset)) {
      ASSERT_LE(piece, StridedBytes::kMaxPreferredPiece);
      offset += piece;
      ASSERT_EQ(offset % (columns * sizeof(float)), 0);
    }
    ASSERT_EQ(offset, end) << round;
  }
}

TEST(Payload, UnpacksSeveralRunsEndToEnd) {
  const Data source = Pattern(30'000, 7);
  const Bytes all = std::as_bytes(std::span(source));
  Data first(5000);
  Data second(9000);
  Payload payload;
  payload.Append(Must(StridedBytes::From(View(first), Access::kWrite)));
  payload.Append(Must(StridedBytes::From(View(second), Access::kWrite)));
  payload.set_whole_size(1 << 30);
  payload.UnpackRuns(100, {{all.subspan(20'000, 4096), Bytes(), all.subspan(1, 9000)}});

  Data expected(14'000);
  std::copy_n(&source[1], 9000, std::copy_n(&source[20'000], 4096, &expected[100]));
  first.insert(first.end(), second.begin(), second.end());
  EXPECT_TRUE(first == expected);
}

}  // namespace
}  // namespace tensorferry
