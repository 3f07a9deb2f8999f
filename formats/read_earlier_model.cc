#include <filesystem>
#include <fstream>
#include <optional>

#include "formats/input_file.h"
#include "formats/model_files.h"
#include "formats/model_folder.h"
#include "formats/model_layout.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

// The name comes from another worker, which must not make us read where StoreModel would not write.
bool IsFileInFolder(const fs::path& folder, const std::string& name) {
  if (!CheckPlainPath(name).ok()) return false;
  std::error_code error;
  for (fs::path parent = fs::path(name).parent_path(); !parent.empty();
       parent = parent.parent_path()) {
    if (fs::is_symlink(folder / parent, error)) return false;
  }
  return fs::is_regular_file(folder / name, error);
}

// Where each of the model's files is, by its name in the model.
std::map<std::string, std::string> PlacesOfWeights(const fs::path& path,
                                                   const std::vector<std::string>& weights) {
  std::map<std::string, std::string> places;
  std::error_code error;
  if (fs::is_regular_file(path, error)) {
    places[kDefaultModelFile] = path.native();
    return places;
  }
  for (const std::string& name : weights) {
    if (IsFileInFolder(path, name)) places[name] = (path / name).native();
  }
  return places;
}

absl::StatusOr<ModelLayout> LayOutIntactFiles(const std::map<std::string, std::string>& places) {
  std::map<std::string, std::string> headers;
  for (const auto& [name, place] : places) {
    const absl::StatusOr<InputFile> file = InputFile::Open(place);
    if (file.ok() && file->contents().format == FileFormat::kSafetensors)
      headers[name] = file->header();
  }
  return LayOut(FileBytes(headers.begin(), headers.end()));
}

}  // namespace

bool ReadEarlierTensors(const std::string& path, const std::vector<std::string>& weights,
                        const TensorGroup& tensors, const std::stop_token& cancel) {
  const std::map<std::string, std::string> places = PlacesOfWeights(path, weights);
  const absl::StatusOr<ModelLayout> layout = LayOutIntactFiles(places);
  if (!layout.ok()) return false;
  std::map<std::string_view, const TensorView*> wanted;
  for (const auto& [name, view] : tensors) wanted[name] = &view;

  bool found = false;
  for (const auto& [name, stored] : layout->files) {
    // Opened again, since a model may have more files than a process has descriptors.
    const absl::StatusOr<InputFile> file = InputFile::Open(places.at(name));
    if (!file.ok()) continue;
    for (const ModelTensor& tensor : stored) {
      if (cancel.stop_requested()) return found;
      const auto match = wanted.find(tensor.name);
      if (match == wanted.end()) continue;
      const TensorView& view = *match->second;
      if (view.dtype != tensor.dtype || view.shape != tensor.shape) continue;
      const MutableBytes bytes(static_cast<std::byte*>(view.data), view.byte_size());
      if (!bytes.empty() && file->Read(tensor.stored.offset, bytes).ok()) found = true;
    }
  }
  return found;
}

bool ReadEarlierFile(const std::string& path, const std::string& name, MutableBytes to) {
  if (!IsFileInFolder(path, name)) return false;
  std::ifstream file(fs::path(path) / name, std::ios::binary);
  return file.read(reinterpret_cast<char*>(to.data()), std::ssize(to)).gcount() > 0;
}

}  // namespace tensorferry
