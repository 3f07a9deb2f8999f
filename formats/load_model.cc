#include <filesystem>
#include <fstream>
#include <set>

#include "base/status.h"
#include "base/text.h"
#include "formats/input_file.h"
#include "formats/model_files.h"
#include "formats/model_folder.h"
#include "formats/model_layout.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

absl::Status CheckFitsMemory(uint64_t bytes) {
  if (bytes <= PhysicalMemory()) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "the model does not fit this host's ",
               FormatByteSize(PhysicalMemory()), " of memory");
}

absl::Status CheckIndex(const std::map<std::string, std::string>& index,
                        const ModelLayout& layout) {
  std::set<std::string_view> shards;
  std::set<std::string_view> present;
  for (const auto& [name, file] : index) {
    if (!shards.insert(file).second) continue;
    for (const ModelTensor& tensor : layout.files.at(file)) present.insert(tensor.stored.name);
  }
  for (const auto& [name, file] : index) {
    if (present.contains(name)) continue;
    return Invalid("the index names the tensor ", Quoted(name), ", which is not in ", Quoted(file));
  }
  return absl::OkStatus();
}

// Without subfolders of weights, a folder whose files share names is several models, not one.
absl::Status CheckOneModel(const ModelLayout& layout) {
  for (const auto& [file, tensors] : layout.files) {
    if (file.find('/') != std::string::npos) return absl::OkStatus();
  }
  std::map<std::string_view, std::string_view> owners;
  for (const auto& [file, tensors] : layout.files) {
    for (const ModelTensor& tensor : tensors) {
      if (const auto [other, is_new] = owners.emplace(tensor.stored.name, file); !is_new) {
        return Invalid("the tensor ", Quoted(tensor.stored.name), " is in ", Quoted(other->second),
                       " and in ", Quoted(file),
                       "; publish one of the files, or a folder with one set of weights");
      }
    }
  }
  return absl::OkStatus();
}

class ModelLoader {
 public:
  absl::StatusOr<LoadedModel> Load(const fs::path& path) && {
    std::error_code error;
    loaded_.model.is_folder = fs::is_directory(path, error);
    if (loaded_.model.is_folder) {
      FERRY_RETURN_IF_ERROR(LoadFolder(path));
    } else {
      std::string name = path.filename();
      if (FormatOfPath(name) != FileFormat::kSafetensors) name += ".safetensors";
      FERRY_RETURN_IF_ERROR(LoadWeights(path, name));
      FERRY_RETURN_IF_ERROR(AddTensors().status());
    }
    return std::move(loaded_);
  }

 private:
  absl::Status LoadFolder(const fs::path& folder) {
    FERRY_ASSIGN_OR_RETURN(ChosenFiles chosen, ChooseFiles(folder));
    FERRY_RETURN_IF_ERROR(CheckFitsMemory(chosen.bytes));
    for (const std::string& name : chosen.weights)
      FERRY_RETURN_IF_ERROR(WithContext(Quoted(name), LoadWeights(folder / name, name)));
    FERRY_ASSIGN_OR_RETURN(const ModelLayout layout, AddTensors());
    for (const auto& [name, index] : chosen.indexes)
      FERRY_RETURN_IF_ERROR(WithContext(Quoted(name), CheckIndex(index, layout)));
    FERRY_RETURN_IF_ERROR(CheckOneModel(layout));
    for (const std::string& name : chosen.others)
      FERRY_RETURN_IF_ERROR(WithContext(Quoted(name), LoadOther(folder / name, name)));
    loaded_.model.empty_folders = std::move(chosen.empty_folders);
    loaded_.left_out = std::move(chosen.left_out);
    return absl::OkStatus();
  }

  absl::StatusOr<MutableBytes> Allocate(uint64_t size) {
    FERRY_RETURN_IF_ERROR(CheckFitsMemory(total_ += size));
    void* memory = loaded_.memory.emplace_back(std::malloc(size + 1), std::free).get();
    if (memory != nullptr) return MutableBytes(static_cast<std::byte*>(memory), size);
    return Error(absl::StatusCode::kResourceExhausted, "cannot allocate ", FormatByteSize(size));
  }

  absl::Status LoadWeights(const fs::path& path, const std::string& name) {
    FERRY_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    if (file.contents().format != FileFormat::kSafetensors) {
      return Invalid("a .npy file's tensor has no name; use `tensorferry send`");
    }
    FERRY_ASSIGN_OR_RETURN(const MutableBytes bytes, Allocate(file.size()));
    FERRY_RETURN_IF_ERROR(file.Read(0, bytes));
    const std::string_view header(reinterpret_cast<char*>(bytes.data()), file.header().size());
    // AddTensors trusts this copy's offsets to lie within the file.
    if (header != file.header())
      return absl::AbortedError("the file changed while it was being read");
    loaded_.model.headers[name] = header;
    return absl::OkStatus();
  }

  absl::StatusOr<ModelLayout> AddTensors() {
    FERRY_ASSIGN_OR_RETURN(ModelLayout layout, LayOut(loaded_.model.headers));
    for (const auto& [file, tensors] : layout.files) {
      const char* start = loaded_.model.headers[file].data();
      for (const ModelTensor& tensor : tensors) {
        TensorView view(static_cast<const void*>(start + tensor.stored.offset), tensor.dtype,
                        tensor.shape);
        view.origin = Origin::kTorch;
        loaded_.model.tensors.emplace_back(tensor.name, std::move(view));
      }
    }
    loaded_.metadata = layout.metadata;
    return layout;
  }

  absl::Status LoadOther(const fs::path& path, const std::string& name) {
    std::error_code error;
    const uint64_t size = fs::file_size(path, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot read it");
    FERRY_ASSIGN_OR_RETURN(const MutableBytes bytes, Allocate(size));
    char* text = reinterpret_cast<char*>(bytes.data());
    std::ifstream file(path, std::ios::binary);
    if (!file.is_open()) return ErrnoError("cannot open it");
    if (!file.read(text, std::ssize(bytes)) || file.peek() != EOF)
      return absl::AbortedError("the file changed while it was being read");
    loaded_.model.other_files[name] = {text, size};
    return absl::OkStatus();
  }

  LoadedModel loaded_;
  uint64_t total_ = 0;
};

}  // namespace

uint64_t Model::TensorBytes() const {
  uint64_t size = 0;
  for (const auto& [name, tensor] : tensors) size += tensor.byte_size();
  return size;
}

absl::StatusOr<LoadedModel> LoadModel(const std::string& path) { return ModelLoader().Load(path); }

}  // namespace tensorferry
