// The checksum of tensors: CRC-64/XZ of their bytes in row-major order, so that it does not depend
// on layout or device. The CRCs of adjacent ranges can be combined, which suits parallel hardware.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"

#include "tensor/strided.h"

namespace tensorferry {

struct ByteRange {
  uint64_t offset;
  uint64_t length;
};

// Each continues `crc`, which is 0 at the start. The tensor is in host memory.
uint64_t Crc64(Bytes bytes, uint64_t crc = 0);
uint64_t Crc64(const StridedBytes& tensor, ByteRange range, int64_t shift, uint64_t crc);

inline constexpr uint64_t kChecksumBlock = 64 << 10;

inline uint64_t CountChecksumBlocks(uint64_t size) {
  return (size + kChecksumBlock - 1) / kChecksumBlock;
}

// The checksum of each kChecksumBlock bytes of the range, and of what remains.
std::vector<uint64_t> BlockChecksums(const StridedBytes& tensor, ByteRange range);

inline constexpr size_t kSamples = 16;
inline constexpr size_t kSampleSize = 64;

// Evenly spaced samples of a tensor of `size` bytes, or the whole of a small one.
absl::InlinedVector<ByteRange, kSamples> SamplesOf(uint64_t size);
// The checksum of those ranges, end to end.
uint64_t SampleChecksum(const StridedBytes& tensor);

}  // namespace tensorferry
