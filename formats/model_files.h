// A model on disk: one .safetensors file, or a tree of them beside files such as config.json.
#pragma once

#include <map>
#include <set>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "base/ownership.h"
#include "formats/tensor_file.h"
#include "tensor/strided.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// Where a folder gets tensors that never were in files.
inline constexpr char kDefaultModelFile[] = "model.safetensors";

// Files' contents, by their paths within a model's folder.
using FileBytes = std::map<std::string, std::string_view>;

// A model in memory. It points to memory that something else owns.
struct Model {
  uint64_t TensorBytes() const;

  bool is_folder = false;
  TensorGroup tensors = {};  // Row-major, and named as LayOut says.
  FileBytes headers = {};  // Of the files that hold `tensors`. Empty if those never were in files.
  FileBytes other_files = {};
  std::set<std::string> empty_folders = {};
};

// A Model, with the memory that it points to.
struct LoadedModel {
  Model model;
  Metadata metadata;
  std::vector<std::string> left_out;
  std::vector<MemoryOwner> memory;
};

// Reads a file or a folder into memory. ChooseFiles decides which files of a folder count.
absl::StatusOr<LoadedModel> LoadModel(const std::string& path);

// Whether a model could be stored there.
absl::Status CheckModelPath(const std::string& path);

// Writes the files byte for byte as they were, or else all tensors into one. None appears before
// all are written, and none outside `path`. Returns their paths.
absl::StatusOr<std::vector<std::string>> StoreModel(const Model& model, const std::string& path);

// These two read what StoreModel would replace at `path`, and return whether they found anything.
// They pass over what is missing or damaged, so the bytes are only a guess at the new ones.

// Fills those of `tensors`, which are row-major, that are there with the same dtype and shape. In a
// folder it looks in the files `weights`.
bool ReadEarlierTensors(const std::string& path, const std::vector<std::string>& weights,
                        const TensorGroup& tensors, const std::stop_token& cancel);
// Reads the start of the folder's file `name`.
bool ReadEarlierFile(const std::string& path, const std::string& name, MutableBytes to);

}  // namespace tensorferry
