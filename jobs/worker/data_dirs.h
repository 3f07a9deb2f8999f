#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tensorferry {

// The folders in which a worker's built-in sources and sink may work. An empty list allows all.
class DataDirs {
 public:
  static absl::StatusOr<DataDirs> From(const std::vector<std::string>& folders);

  bool allows_all() const { return folders_.empty(); }
  // Fails if `path`, with symbolic links resolved, is outside them.
  absl::Status Check(const std::string& path) const;

 private:
  std::vector<std::filesystem::path> folders_;
};

}  // namespace tensorferry
