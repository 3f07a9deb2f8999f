// What a .safetensors or .npy file holds, and where.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "tensorferry/tensor.h"

namespace tensorferry {

enum class FileFormat { kSafetensors, kNpy };

using Metadata = std::map<std::string, std::string>;

struct StoredTensor {
  std::string name;            // Empty in a .npy file.
  std::optional<DType> dtype;  // Unset for elements that no DType describes, such as records or F6.
  Dims shape;                  // In elements of `dtype`, if there is one.
  uint64_t offset = 0;         // From the start of the file.
  uint64_t size = 0;
  bool column_major = false;
  bool big_endian = false;
};

struct TensorFile {
  FileFormat format = FileFormat::kSafetensors;
  // By offset. They cover everything after the header, but anything may follow a .npy array.
  std::vector<StoredTensor> tensors;
  Metadata metadata;
};

// Enough of a file's start for HeaderSize.
inline constexpr size_t kFilePreambleSize = 16;

// How many bytes come before the tensors. The content decides the format, not the file's name.
absl::StatusOr<uint64_t> HeaderSize(std::string_view preamble, uint64_t file_size);

// Checks the header for consistency, and against the file's size. Pass an error through Redacted
// before another program gets it.
absl::StatusOr<TensorFile> ParseHeader(std::string_view header, uint64_t file_size);

// A parse error may quote the file, which helps a user whose own command opened it. A worker opens
// files for other programs, and must tell them only the cause. Redactable attaches that cause to a
// detailed error, and Redacted returns it in the error's place.
absl::Status Redactable(std::string_view cause, absl::Status detailed);
absl::Status Redacted(const absl::Status& status);

// ".safetensors" or ".npy".
std::string_view ExtensionOf(FileFormat format);
std::optional<FileFormat> FormatOfPath(std::string_view path);

}  // namespace tensorferry
