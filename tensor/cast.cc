#include "tensor/cast.h"

#include "tensor/kernels/float_cast.h"
#include "tensor/scratch_pieces.h"

namespace tensorferry {
namespace {

// Shorter ones are cast together, in a buffer.
bool HasRunsToCastInPlace(TypedBytes tensor) {
  return tensor.bytes.axes().empty() || tensor.bytes.run_size() >= 1024 * SizeOf(tensor.dtype);
}

// Calls use(address, elements done so far, elements).
template <typename Use>
void ForEachRunOfElements(TypedBytes tensor, uint64_t first, uint64_t count, Use use) {
  const size_t size = SizeOf(tensor.dtype);
  for (uint64_t done = 0, part = 0; done < count; done += part) {
    const MutableBytes run = tensor.bytes.RunAt((first + done) * size);
    part = std::min<uint64_t>(run.size() / size, count - done);
    use(run.data(), done, part);
  }
}

}  // namespace

void PackAndCast(TypedBytes from, uint64_t first, uint64_t count, std::byte* to, DType to_dtype,
                 Stores stores) {
  const size_t size = SizeOf(from.dtype);
  if (from.dtype == to_dtype) return from.bytes.Pack(first * size, {to, count * size}, 0, stores);
  const auto cast = [&](const std::byte* elements, uint64_t done, uint64_t part) {
    CastFloats(to + done * SizeOf(to_dtype), to_dtype, elements, from.dtype, part, stores);
  };
  if (HasRunsToCastInPlace(from)) return ForEachRunOfElements(from, first, count, cast);
  ForEachScratchPiece(from.bytes, first * size, count * size, [&](uint64_t at, MutableBytes piece) {
    from.bytes.Pack(at, piece);
    cast(piece.data(), at / size - first, piece.size() / size);
  });
}

void CastAndUnpack(TypedBytes to, uint64_t first, uint64_t count, const std::byte* from,
                   DType from_dtype, Stores stores) {
  const size_t size = SizeOf(to.dtype);
  if (from_dtype == to.dtype) return to.bytes.Unpack(first * size, {from, count * size}, 0, stores);
  const auto cast = [&](std::byte* elements, uint64_t done, uint64_t part, Stores how) {
    CastFloats(elements, to.dtype, from + done * SizeOf(from_dtype), from_dtype, part, how);
  };
  if (HasRunsToCastInPlace(to)) {
    return ForEachRunOfElements(
        to, first, count,
        [&](std::byte* run, uint64_t done, uint64_t part) { cast(run, done, part, stores); });
  }
  ForEachScratchPiece(to.bytes, first * size, count * size, [&](uint64_t at, MutableBytes piece) {
    cast(piece.data(), at / size - first, piece.size() / size, Stores::kCached);
    to.bytes.Unpack(at, piece, 0, stores);
  });
}

}  // namespace tensorferry
