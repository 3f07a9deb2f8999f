#include "formats/file_tasks.h"

#include <algorithm>
#include <filesystem>

#include "base/status.h"
#include "base/text.h"
#include "formats/tensor_file.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

absl::Status AddFolder(const Task& folder, std::vector<Task>& tasks) {
  std::error_code error;
  std::vector<std::string> files;
  for (fs::directory_iterator entry(folder.name, error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name[0] != '.' && FormatOfPath(name)) files.push_back(entry->path());
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot list " + Quoted(folder.name));
  if (files.empty()) return Invalid(Quoted(folder.name), " has no .safetensors or .npy file");
  std::sort(files.begin(), files.end());
  for (std::string& file : files) tasks.push_back({std::move(file), folder.start, folder.stop});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Task>> WithFoldersListed(const std::vector<Task>& tasks) {
  std::vector<Task> listed;
  for (const Task& task : tasks) {
    std::error_code error;
    // Looking at each of a million files on a shared disk would take minutes.
    if (FormatOfPath(task.name) || !fs::is_directory(task.name, error)) {
      listed.push_back(task);
    } else {
      FERRY_RETURN_IF_ERROR(AddFolder(task, listed));
    }
  }
  return listed;
}

}  // namespace tensorferry
