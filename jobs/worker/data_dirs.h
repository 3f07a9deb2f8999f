#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tensorferry {

// The folders in which a worker's built-in sources and sink may work. None stands for all.
class DataDirs {
 public:
  static absl::StatusOr<DataDirs> From(const std::vector<std::string>& folders);

  bool allows_all() const { return folders_.empty(); }
  // Links are followed first.
  absl::Status Check(const std::string& path) const;

 private:
  std::vector<std::filesystem::path> folders_;
};

}  // namespace tensorferry
