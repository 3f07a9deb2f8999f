// A .safetensors file: the size of a JSON header in 8 bytes, the header, and the tensors.
#pragma once

#include <string_view>

#include "formats/tensor_file.h"

namespace tensorferry {

// Without this in a file's metadata, transformers refuses it.
inline constexpr std::pair<const char*, const char*> kPyTorchFormat = {"format", "pt"};

// These take at least the file's first 10 bytes.
bool IsSafetensors(std::string_view preamble);
absl::StatusOr<uint64_t> SafetensorsHeaderSize(std::string_view preamble);

absl::StatusOr<TensorFile> ParseSafetensorsHeader(std::string_view header);

// The result includes the size field. The widest dtypes come first, so that each tensor is aligned.
absl::StatusOr<std::string> MakeSafetensorsHeader(TensorGroup tensors, const Metadata& metadata);

}  // namespace tensorferry
