#include "tensor/change_coding.h"

#include <zstd.h>

#include <memory>

#include "base/status.h"

namespace tensorferry {
namespace {

constexpr uint32_t kGapGoesOn = 255;
// A shorter plane does not pay for a Huffman table of its own.
constexpr size_t kMinSeparatePlane = 512;

// Contexts take longer to make than a small tensor takes to code, so each thread keeps its own.
ZSTD_CCtx* Compressor() {
  thread_local const std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> kContext(ZSTD_createCCtx(),
                                                                                 ZSTD_freeCCtx);
  return kContext.get();
}

ZSTD_DCtx* Decompressor() {
  thread_local const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> kContext(ZSTD_createDCtx(),
                                                                                 ZSTD_freeDCtx);
  return kContext.get();
}

template <size_t kSize>
void SplitIntoPlanes(const std::byte* __restrict flips, size_t count, uint8_t* __restrict planes) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t plane = 0; plane < kSize; ++plane)
      planes[plane * count + i] = static_cast<uint8_t>(flips[i * kSize + plane]);
  }
}

template <size_t kSize>
void JoinPlanes(const uint8_t* __restrict planes, size_t count, std::byte* __restrict flips) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t plane = 0; plane < kSize; ++plane)
      flips[i * kSize + plane] = std::byte{planes[plane * count + i]};
  }
}

std::vector<uint8_t> PlanesOf(const Changes& changes) {
  const size_t count = changes.count();
  const size_t size = changes.element_size;
  std::vector<uint8_t> planes(count * (size + 1) + changes.positions.back() / kGapGoesOn,
                              kGapGoesOn);
  WithElementSize(size, [&]<size_t kSize>() {
    SplitIntoPlanes<kSize>(changes.flips.data(), count, planes.data());
  });
  uint8_t* next = planes.data() + count * size;
  uint32_t expected = 0;
  for (const uint32_t position : changes.positions) {
    const uint32_t gap = position - std::exchange(expected, position + 1);
    next += gap / kGapGoesOn;
    *next++ = gap % kGapGoesOn;
  }
  planes.resize(next - planes.data());
  return planes;
}

}  // namespace

absl::StatusOr<std::string> EncodeChanges(const Changes& changes) {
  if (changes.count() == 0) return std::string();
  ZSTD_CCtx* const context = Compressor();
  if (context == nullptr) return absl::ResourceExhaustedError("no memory to encode a delta");
  const std::vector<uint8_t> planes = PlanesOf(changes);
  ZSTD_CCtx_reset(context, ZSTD_reset_session_only);
  ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, 1);
  // The gain is in the entropy coding. Short matches here are chance, and cost more than they save.
  ZSTD_CCtx_setParameter(context, ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context, ZSTD_c_hashLog, 6);
  ZSTD_CCtx_setParameter(context, ZSTD_c_windowLog, 15);
  ZSTD_CCtx_setPledgedSrcSize(context, planes.size());

  const size_t separate = changes.count() >= kMinSeparatePlane ? changes.element_size : 0;
  std::string encoded(ZSTD_compressBound(planes.size()) + separate * ZSTD_compressBound(0), '\0');
  ZSTD_outBuffer out{encoded.data(), encoded.size(), 0};
  ZSTD_inBuffer in{planes.data(), 0, 0};
  for (size_t plane = 0; plane <= separate; ++plane) {
    const bool is_last = plane == separate;
    in.size = is_last ? planes.size() : in.size + changes.count();
    const size_t left =
        ZSTD_compressStream2(context, &out, &in, is_last ? ZSTD_e_end : ZSTD_e_flush);
    if (left != 0) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "cannot encode a delta: ", ZSTD_getErrorName(left));
    }
  }
  return encoded.substr(0, out.pos);
}

absl::StatusOr<Changes> DecodeChanges(std::string_view encoded, uint64_t count, size_t element_size,
                                      uint32_t volume) {
  const auto malformed = [] { return absl::DataLossError("its delta is malformed"); };
  Changes changes{element_size};
  if (count > volume || (count == 0) != encoded.empty()) return malformed();
  if (count == 0) return changes;
  ZSTD_DCtx* const context = Decompressor();
  if (context == nullptr) return absl::ResourceExhaustedError("no memory to decode a delta");
  std::vector<uint8_t> planes(count * (element_size + 1) + volume / kGapGoesOn);
  const size_t size =
      ZSTD_decompressDCtx(context, planes.data(), planes.size(), encoded.data(), encoded.size());
  if (ZSTD_isError(size) != 0 || size < count * (element_size + 1)) return malformed();

  changes.Resize(count);
  WithElementSize(element_size, [&]<size_t kSize>() {
    JoinPlanes<kSize>(planes.data(), count, changes.flips.data());
  });
  const uint8_t* next = planes.data() + count * element_size;
  const uint8_t* const end = planes.data() + size;
  uint32_t* const positions = changes.positions.data();
  uint64_t position = 0;
  size_t found = 0;
  for (; next < end && found < count; ++next) {
    const size_t ends = *next != kGapGoesOn ? 1 : 0;
    positions[found] = position += *next;
    position += ends;
    found += ends;
  }
  if (next != end || found != count || position > volume) return malformed();
  return changes;
}

}  // namespace tensorferry
