#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

#include "base/system.h"
#include "tensor/strided.h"

namespace tensorferry {

// Writes a file atomically. Until Commit it has no name, where the file system allows, so that even
// a killed process leaves nothing behind. Not thread-safe.
class OutputFile {
 public:
  // What becomes of a symbolic link at the path.
  enum class Link : uint8_t { kFollow, kReplace };

  // Makes the folders that are missing.
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path,
                                                            Link link = Link::kFollow);

  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();

  // Fails early if the disk is too small.
  absl::Status Reserve(uint64_t size);
  absl::Status Append(Bytes bytes);
  // Flushes the file under a temporary name and frees its descriptor. Calling it is optional.
  absl::Status Close();
  // Flushes the file, and renames it over whatever was at the path.
  absl::Status Commit();

 private:
  const std::filesystem::path path_;
  const std::filesystem::path temporary_;
  FileDescriptor fd_;
  bool has_name_ = false;  // Whether it is at temporary_.
  uint64_t size_ = 0;
};

}  // namespace tensorferry
