#include <zstd.h>

#include "tensor/change_coding.h"
#include "tensor/checksum.h"
#include "tests/fuzz/require.h"

namespace tensorferry {
namespace {

// Whatever decodes must stay within a tensor of exactly that size, which the sanitizer watches.
void FuzzDelta(std::string_view encoded, uint64_t count, size_t element, uint32_t volume) {
  const absl::StatusOr<Changes> changes = DecodeChanges(encoded, count, element, volume);
  if (!changes.ok()) {
    FUZZ_REQUIRE(absl::IsDataLoss(changes.status()));
    return;
  }
  FUZZ_REQUIRE(changes->count() == count);
  std::vector<std::byte> memory(volume * element);
  const StridedBytes tensor(memory);
  std::vector<uint64_t> foreseen = BlockChecksums(tensor, {0, memory.size()});
  ApplyToChecksums(*changes, memory.size(), foreseen);
  ApplyChanges(*changes, tensor);
  FUZZ_REQUIRE(foreseen == BlockChecksums(tensor, {0, memory.size()}));
  const auto again = DecodeChanges(EncodeChanges(*changes).value_or(""), count, element, volume);
  FUZZ_REQUIRE(again.ok() && again->positions == changes->positions &&
               again->flips == changes->flips);
}

}  // namespace
}  // namespace tensorferry

// After three bytes of sizes, the input is a zstd frame, and also what such a frame holds.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 3) return 0;
  const size_t element = size_t{1} << data[0] % 6;
  const uint32_t volume = data[2] * 17;
  const std::string_view rest(reinterpret_cast<const char*>(data) + 3, size - 3);
  tensorferry::FuzzDelta(rest, data[1], element, volume);
  std::string frame(ZSTD_compressBound(rest.size()), '\0');
  frame.resize(ZSTD_compress(frame.data(), frame.size(), rest.data(), rest.size(), 1));
  for (const size_t count : {size_t{data[1]}, rest.size() / (element + 1)})
    tensorferry::FuzzDelta(frame, count, element, volume);
  return 0;
}
