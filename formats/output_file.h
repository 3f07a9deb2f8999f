#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

#include "base/system.h"
#include "tensor/strided.h"

namespace tensorferry {

// A file that appears under its name whole or not at all. Until Commit it has no name, where the
// file system allows, so that even a killed process leaves nothing behind.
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
  // Makes it durable under a temporary name, which frees its descriptor. Commit does so if need be.
  absl::Status Close();
  // Makes it durable, and replaces what had the name.
  absl::Status Commit();

 private:
  const std::filesystem::path path_;
  const std::filesystem::path temporary_;
  FileDescriptor fd_;
  bool has_name_ = false;  // Whether it is at temporary_.
  uint64_t size_ = 0;
};

}  // namespace tensorferry
