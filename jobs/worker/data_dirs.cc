#include "jobs/worker/data_dirs.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

namespace fs = std::filesystem;

absl::StatusOr<DataDirs> DataDirs::From(const std::vector<std::string>& folders) {
  DataDirs dirs;
  for (const std::string& folder : folders) {
    std::error_code error;
    if (!fs::is_directory(dirs.folders_.emplace_back(fs::canonical(folder, error)), error)) {
      return Invalid("the data folder ", Quoted(folder), " does not exist, or is no folder");
    }
  }
  return dirs;
}

absl::Status DataDirs::Check(const std::string& path) const {
  if (path.find('\0') != std::string::npos) return Invalid("a path cannot have a zero byte");
  if (folders_.empty()) return absl::OkStatus();
  std::error_code error;
  fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
  // Again, since ".." after a missing folder is resolved as text, and may have led to a link.
  if (!error) real = fs::weakly_canonical(real, error);
  for (const fs::path& folder : folders_) {
    if (std::mismatch(folder.begin(), folder.end(), real.begin(), real.end()).first == folder.end())
      return absl::OkStatus();
  }
  return absl::PermissionDeniedError("it is outside the worker's data folders (--data-dirs)");
}

}  // namespace tensorferry
