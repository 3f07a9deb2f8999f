// A model on disk: one .safetensors file, or a folder of shards beside files such as config.json.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "base/strided.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// A model in memory. It points to memory that something else owns.
struct Model {
  uint64_t TensorBytes() const;

  bool is_folder = false;
  TensorGroup tensors;  // Row-major.
  // By file name: a .safetensors file's header, or all of any other file. Empty if the tensors
  // never were in files.
  std::map<std::string, std::string_view> heads;
};

struct LoadedModel {
  Model model;
  std::vector<std::string> left_out;  // Subfolders, and weights in other formats.
  std::vector<std::shared_ptr<void>> memory;
};

// Of a folder with an index, it takes the shards that the index names.
absl::StatusOr<LoadedModel> LoadModel(const std::string& path);

// Whether a model could be stored there.
absl::Status CheckModelPath(const std::string& path);

// Writes the files byte for byte as they were, or else all tensors into one. None appears before
// all are written. Returns their paths.
absl::StatusOr<std::vector<std::string>> StoreModel(const Model& model, const std::string& path);

}  // namespace tensorferry
