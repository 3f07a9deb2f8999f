// A .npy file: a magic string, a version, a header in Python's syntax, and one array.
#pragma once

#include <string_view>

#include "formats/tensor_file.h"

namespace tensorferry {

// These take at least the file's first 10 bytes.
bool IsNpy(std::string_view preamble);
absl::StatusOr<uint64_t> NpyHeaderSize(std::string_view preamble);

absl::StatusOr<TensorFile> ParseNpyHeader(std::string_view header);

}  // namespace tensorferry
