// Which files of a folder make a model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tensorferry {

// Paths are relative to the folder.
struct ChosenFiles {
  std::set<std::string> weights;  // The .safetensors files that a loader would take.
  std::set<std::string> others;
  std::set<std::string> empty_folders;
  // Further copies of the top folder's weights, and what is neither a file nor a folder.
  std::vector<std::string> left_out;
  // For each index file, its map from tensor names to shard files.
  std::map<std::string, std::map<std::string, std::string>> indexes;
  uint64_t bytes = 0;  // Of `weights` and `others`.
};

// Follows links, and passes over hidden files and folders.
absl::StatusOr<ChosenFiles> ChooseFiles(const std::filesystem::path& folder);

// For a path that comes from another worker. It refuses hidden names, ".." and a leading slash.
absl::Status CheckPlainPath(const std::string& path);

}  // namespace tensorferry
