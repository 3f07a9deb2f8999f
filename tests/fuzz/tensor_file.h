#pragma once

#include <string>

#include "formats/tensor_file.h"
#include "tests/fuzz/require.h"

namespace tensorferry {

template <typename Number>
std::string LittleEndian(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// Reads `start` as the command would, in files with a few amounts of data after it.
inline void FuzzTensorFile(const std::string& start) {
  for (uint64_t more : {uint64_t{0}, uint64_t{24}, uint64_t{1} << 40}) {
    const uint64_t file_size = start.size() + more;
    const absl::StatusOr<uint64_t> header_size =
        HeaderSize(std::string(start, 0, kFilePreambleSize), file_size);
    if (!header_size.ok()) continue;
    FUZZ_REQUIRE(*header_size <= file_size);
    if (*header_size > start.size()) continue;
    const absl::StatusOr<TensorFile> file = ParseHeader(start.substr(0, *header_size), file_size);
    if (!file.ok()) continue;
    uint64_t end = *header_size;
    for (const StoredTensor& tensor : file->tensors) {
      FUZZ_REQUIRE(tensor.offset == end && tensor.size <= file_size - end);
      if (tensor.dtype) {
        FUZZ_REQUIRE(
            TensorView(static_cast<void*>(nullptr), *tensor.dtype, tensor.shape).byte_size() ==
            tensor.size);
      }
      end += tensor.size;
    }
    FUZZ_REQUIRE(end == file_size || file->format == FileFormat::kNpy);
  }
}

}  // namespace tensorferry
