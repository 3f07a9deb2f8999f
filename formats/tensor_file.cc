#include "formats/tensor_file.h"

#include "absl/strings/cord.h"
#include "absl/strings/match.h"

#include "base/status.h"
#include "base/text.h"
#include "formats/npy.h"
#include "formats/safetensors.h"

namespace tensorferry {
namespace {

constexpr char kCausePayload[] = "tensorferry/file-cause";
// The safetensors library's own limit.
constexpr uint64_t kMaxHeaderSize = 100'000'000;

absl::Status Truncated(const char* part, uint64_t needed, uint64_t file_size) {
  return Redactable("the file is truncated",
                    Invalid("the file is truncated: its ", part, " at byte ", needed,
                            ", but it has only ", file_size, " bytes"));
}

absl::Status NotATensorFile(std::string_view preamble) {
  if (preamble.starts_with("PK\x03\x04")) {
    return Invalid("the file is a zip archive, such as .npz or .pt, not .safetensors or .npy");
  }
  if (preamble.starts_with("version https:")) {
    return Invalid("the file is a Git LFS pointer, not the tensors; run `git lfs pull`");
  }
  return Invalid("the file is neither .safetensors nor .npy");
}

}  // namespace

absl::StatusOr<uint64_t> HeaderSize(std::string_view preamble, uint64_t file_size) {
  preamble = preamble.substr(0, kFilePreambleSize);
  if (file_size == 0) return Invalid("the file is empty");
  if (preamble.size() < 10) {
    return Invalid("the file is truncated: ", file_size, " bytes cannot hold a header");
  }
  if (!IsNpy(preamble) && !IsSafetensors(preamble)) return NotATensorFile(preamble);
  FERRY_ASSIGN_OR_RETURN(const uint64_t size, IsNpy(preamble) ? NpyHeaderSize(preamble)
                                                              : SafetensorsHeaderSize(preamble));
  if (size > file_size) return Truncated("header ends", size, file_size);
  if (size > kMaxHeaderSize) {
    return Invalid("the header is larger than the limit of ", kMaxHeaderSize, " bytes");
  }
  return size;
}

absl::StatusOr<TensorFile> ParseHeader(std::string_view header, uint64_t file_size) {
  FERRY_ASSIGN_OR_RETURN(const uint64_t size, HeaderSize(header, file_size));
  if (size != header.size()) return Invalid("the header is not of the size that it states");
  FERRY_ASSIGN_OR_RETURN(TensorFile file,
                         IsNpy(header) ? ParseNpyHeader(header) : ParseSafetensorsHeader(header));
  const uint64_t end =
      file.tensors.empty() ? size : file.tensors.back().offset + file.tensors.back().size;
  if (end > file_size) return Truncated("tensors end", end, file_size);
  // NumPy ignores what follows the array, and appends further arrays there.
  if (end < file_size && file.format != FileFormat::kNpy) {
    return Redactable("the file has bytes after its last tensor",
                      Invalid("the file has ", file_size - end, " bytes after its last tensor"));
  }
  return file;
}

absl::Status Redactable(std::string_view cause, absl::Status detailed) {
  detailed.SetPayload(kCausePayload, absl::Cord(Absl(cause)));
  return detailed;
}

absl::Status Redacted(const absl::Status& status) {
  const auto cause = status.GetPayload(kCausePayload);
  return cause ? absl::Status(status.code(), std::string(*cause)) : status;
}

std::string_view ExtensionOf(FileFormat format) {
  return format == FileFormat::kNpy ? ".npy" : ".safetensors";
}

std::optional<FileFormat> FormatOfPath(std::string_view path) {
  for (FileFormat format : {FileFormat::kSafetensors, FileFormat::kNpy}) {
    if (absl::EndsWithIgnoreCase(Absl(path), Absl(ExtensionOf(format)))) return format;
  }
  return std::nullopt;
}

}  // namespace tensorferry
