#include "tensor/checksum.h"

#include <lzma.h>

#include <algorithm>
#include <array>

namespace tensorferry {

uint64_t Crc64(Bytes bytes, uint64_t crc) {
  return lzma_crc64(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), crc);
}

uint64_t Crc64(const StridedBytes& tensor, ByteRange range, int64_t shift, uint64_t crc) {
  if (tensor.axes().empty()) {
    return Crc64({tensor.base() + shift + range.offset, range.length}, crc);
  }
  std::array<std::byte, 16 << 10> scratch;  // NOLINT(*-member-init)
  for (uint64_t done = 0; done < range.length; done += scratch.size()) {
    const MutableBytes piece(scratch.data(),
                             std::min<uint64_t>(scratch.size(), range.length - done));
    tensor.Pack(range.offset + done, piece, shift);
    crc = Crc64(piece, crc);
  }
  return crc;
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
