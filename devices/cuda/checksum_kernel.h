// The kernel that computes CRC-64/XZ. A CRC is a remainder of polynomials, so each thread takes
// that of one piece, multiplies it by x to the number of bits that follow, and adds it to the sum.
#pragma once

#include <cstdint>

#include "devices/layout_part.h"

namespace tensorferry {

inline constexpr char kChecksumKernelName[] = "tensorferry_checksum";
inline constexpr uint64_t kChecksumPiece = 4096;

struct ChecksumArguments {
  LayoutTables bytes;
  uint64_t size;
  uint64_t block_size;  // Each block has a sum. Either `size`, or a multiple of kChecksumPiece.
  uint64_t sums;        // The address of words that start as 0.
};

// A polynomial has x^0 in its highest bit.
FERRY_ON_HOST_AND_GPU inline uint64_t TimesX(uint64_t polynomial) {
  constexpr uint64_t kCrc64Xz = 0xC96C5795D7870F42;
  return (polynomial >> 1) ^ (kCrc64Xz & (0 - (polynomial & 1)));
}

FERRY_ON_HOST_AND_GPU inline uint64_t TimesPolynomial(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  for (; a != 0; a <<= 1, b = TimesX(b)) product ^= b & (0 - (a >> 63));
  return product;
}

// The remainder after `count` more bytes of zeros.
FERRY_ON_HOST_AND_GPU inline uint64_t AfterZeros(uint64_t remainder, uint64_t count) {
  for (uint64_t power = uint64_t{1} << (63 - 8); count != 0; count /= 2) {
    if (count % 2 != 0) remainder = TimesPolynomial(remainder, power);
    power = TimesPolynomial(power, power);
  }
  return remainder;
}

// Continues `crc` over `size` bytes whose sum the kernel has computed.
inline uint64_t ContinueCrc(uint64_t crc, uint64_t sum, uint64_t size) {
  return ~(AfterZeros(~crc, size) ^ sum);
}

// Adds one thread's term to its sum. `memory.template At<T>(address)` is the T there.
template <typename Memory>
FERRY_ON_HOST_AND_GPU void AddChecksumTerm(const ChecksumArguments& job, uint64_t thread,
                                           Memory& memory) {
  uint64_t at = thread * kChecksumPiece;
  if (at >= job.size) return;
  const uint64_t block = at / job.block_size;
  const uint64_t end = job.size - at < kChecksumPiece ? job.size : at + kChecksumPiece;
  uint64_t remainder = 0;
  while (at < end) {
    LayoutRun run = job.bytes.RunAt(job.bytes.PartAt(at), at);
    if (run.length > end - at) run.length = end - at;
    at += run.length;
    while (run.length > 0) {
      const uint32_t step = run.length >= 8 && run.address % 8 == 0 ? 8 : 1;
      remainder ^= step == 8 ? memory.template At<uint64_t>(run.address)
                             : memory.template At<uint8_t>(run.address);
      for (uint32_t bit = 0; bit < 8 * step; ++bit) remainder = TimesX(remainder);
      run = {run.address + step, run.length - step};
    }
  }
  const uint64_t block_end = (block + 1) * job.block_size;
  memory.AtomicXor(job.sums + block * sizeof(uint64_t),
                   AfterZeros(remainder, (block_end < job.size ? block_end : job.size) - end));
}

}  // namespace tensorferry
