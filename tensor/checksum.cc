#include "tensor/checksum.h"

#include <lzma.h>

#include <array>

#include "tensor/kernels/crc_folding.h"
#include "tensor/scratch_pieces.h"

namespace tensorferry {
namespace {

uint64_t ShortCrc64(Bytes bytes, uint64_t crc) {
  return lzma_crc64(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), crc);
}

}  // namespace

uint64_t Crc64(Bytes bytes, uint64_t crc) {
  if (bytes.size() >= 8 * sizeof(FoldedBytes)) {
    FoldedBytes folded;  // NOLINT(*-member-init)
    if (const size_t done = FoldForCrc64(bytes, crc, folded); done > 0) {
      crc = ShortCrc64(folded, UINT64_MAX);
      bytes = bytes.subspan(done);
    }
  }
  return ShortCrc64(bytes, crc);
}

uint64_t Crc64(const StridedBytes& tensor, ByteRange range, int64_t shift, uint64_t crc) {
  if (tensor.axes().empty()) {
    return Crc64({tensor.base() + shift + range.offset, range.length}, crc);
  }
  ForEachScratchPiece(tensor, range.offset, range.length, [&](uint64_t offset, MutableBytes piece) {
    tensor.Pack(offset, piece, shift);
    crc = Crc64(piece, crc);
  });
  return crc;
}

std::vector<uint64_t> BlockChecksums(const StridedBytes& tensor, ByteRange range) {
  std::vector<uint64_t> checksums(CountChecksumBlocks(range.length));
  const auto add = [&](uint64_t at, Bytes bytes) {
    for (uint64_t length = 0; !bytes.empty(); at += length, bytes = bytes.subspan(length)) {
      length = std::min(bytes.size(), kChecksumBlock - at % kChecksumBlock);
      checksums[at / kChecksumBlock] = Crc64(bytes.first(length), checksums[at / kChecksumBlock]);
    }
  };
  if (tensor.axes().empty()) {
    add(0, {tensor.base() + range.offset, range.length});
    return checksums;
  }
  ForEachScratchPiece(tensor, range.offset, range.length, [&](uint64_t offset, MutableBytes piece) {
    tensor.Pack(offset, piece);
    add(offset - range.offset, piece);
  });
  return checksums;
}

absl::InlinedVector<ByteRange, kSamples> SamplesOf(uint64_t size) {
  if (size <= kSamples * kSampleSize) return {{0, size}};
  absl::InlinedVector<ByteRange, kSamples> samples;
  for (size_t i = 0; i < kSamples; ++i) {
    samples.push_back({i * (size - kSampleSize) / (kSamples - 1), kSampleSize});
  }
  return samples;
}

uint64_t SampleChecksum(const StridedBytes& tensor) {
  // Gathered first, so that their cache misses overlap.
  std::array<std::byte, kSamples * kSampleSize> gathered;  // NOLINT(*-member-init)
  size_t size = 0;
  for (const ByteRange& sample : SamplesOf(tensor.size())) {
    tensor.Pack(sample.offset, {gathered.data() + size, sample.length});
    size += sample.length;
  }
  return Crc64({gathered.data(), size});
}

}  // namespace tensorferry
