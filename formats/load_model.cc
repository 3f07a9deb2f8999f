#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"
#include "formats/input_file.h"
#include "formats/model_files.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

constexpr char kUsualShard[] = "model.safetensors";
constexpr char kUsualIndex[] = "model.safetensors.index.json";

// Also a variant's, such as model.safetensors.index.fp16.json.
bool IsIndex(const std::string& name) {
  const std::string lower = absl::AsciiStrToLower(name);
  return absl::StrContains(lower, ".safetensors.index.") && lower.ends_with(".json");
}

// Such as model.fp16.safetensors.
bool IsVariant(const std::string& name) {
  return name.starts_with("model.") && name != kUsualShard;
}

bool IsOtherWeights(const std::string& name) {
  for (const char* ending :
       {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".pt", ".pth", ".tflite"}) {
    if (absl::EndsWithIgnoreCase(name, ending) ||
        absl::EndsWithIgnoreCase(name, absl::StrCat(ending, ".index.json"))) {
      return true;
    }
  }
  return false;
}

class Loader {
 public:
  absl::StatusOr<LoadedModel> Load(const fs::path& path) && {
    std::error_code error;
    loaded_.model.is_folder = fs::is_directory(path, error);
    FERRY_RETURN_IF_ERROR(loaded_.model.is_folder ? LoadFolder(path) : LoadShard(path));
    return std::move(loaded_);
  }

 private:
  absl::StatusOr<MutableBytes> Allocate(uint64_t size) {
    if ((total_ += size) > PhysicalMemory()) {
      return Error(absl::StatusCode::kResourceExhausted, "the model does not fit this host's ",
                   FormatByteSize(PhysicalMemory()), " of memory");
    }
    void* memory = loaded_.memory.emplace_back(std::malloc(size + 1), std::free).get();
    if (memory != nullptr) return MutableBytes(static_cast<std::byte*>(memory), size);
    return Error(absl::StatusCode::kResourceExhausted, "cannot allocate ", FormatByteSize(size));
  }

  absl::Status LoadShard(const fs::path& path) {
    FERRY_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    if (file.contents().format != FileFormat::kSafetensors) {
      return Invalid("a .npy file's tensor has no name; use `tensorferry send`");
    }
    FERRY_ASSIGN_OR_RETURN(const MutableBytes bytes, Allocate(file.size()));
    FERRY_RETURN_IF_ERROR(file.Read(0, bytes));
    std::string name = path.filename();
    if (FormatOfPath(name) != FileFormat::kSafetensors) name += ".safetensors";
    loaded_.model.heads[name] = {reinterpret_cast<const char*>(bytes.data()), file.header().size()};
    for (const StoredTensor& tensor : file.contents().tensors) {
      if (const auto [other, is_new] = files_.emplace(tensor.name, name); !is_new) {
        return Invalid("the tensor ", Quoted(tensor.name), " is in ", Quoted(other->second),
                       " too; publish one of the files, or a folder with one set of weights");
      }
      // Elements that are smaller than a byte travel as their bytes.
      TensorView view(static_cast<const void*>(bytes.data() + tensor.offset),
                      tensor.dtype.value_or(DType::kUInt8),
                      tensor.dtype ? tensor.shape : Dims{static_cast<int64_t>(tensor.size)});
      view.origin = Origin::kTorch;
      loaded_.model.tensors.emplace_back(tensor.name, std::move(view));
    }
    return absl::OkStatus();
  }

  absl::Status LoadWhole(const fs::path& path) {
    std::error_code error;
    const uint64_t size = fs::file_size(path, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot read it");
    FERRY_ASSIGN_OR_RETURN(const MutableBytes bytes, Allocate(size));
    char* text = reinterpret_cast<char*>(bytes.data());
    std::ifstream file(path, std::ios::binary);
    if (!file.is_open()) return ErrnoError("cannot open it");
    if (!file.read(text, std::ssize(bytes)) || file.peek() != EOF)
      return absl::AbortedError("the file changed while it was being read");
    loaded_.model.heads[path.filename()] = {text, size};
    return absl::OkStatus();
  }

  absl::Status ReadIndex(const std::string& name) {
    nlohmann::json index;
    try {
      index = nlohmann::json::parse(loaded_.model.heads[name]);
    } catch (const nlohmann::json::exception& error) {
      return Invalid("it is not JSON: ", Printable(error.what()));
    }
    const auto map = index.is_object() ? index.find("weight_map") : index.end();
    if (map == index.end() || !map->is_object()) return Invalid("it is not JSON with a weight_map");
    for (const auto& [tensor, file] : map->items()) {
      if (!file.is_string()) return Invalid("it gives no file for ", Quoted(tensor));
      indexed_[tensor] = fs::path(file.get<std::string>()).lexically_normal();
    }
    return absl::OkStatus();
  }

  absl::Status LoadFolder(const fs::path& folder) {
    std::error_code error;
    std::set<std::string> names;
    for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
      if (!entry->path().filename().native().starts_with('.'))
        names.insert(entry->path().filename());
    }
    if (error) return absl::ErrnoToStatus(error.value(), "cannot list the folder");

    // As loaders do, it prefers the usual names to other sets of weights.
    const bool single = names.contains(kUsualShard);
    const bool usual_index = !single && names.contains(kUsualIndex);
    const auto is_other_set = [&](const std::string& name) {
      if (IsIndex(name)) return single || (usual_index && name != kUsualIndex);
      if (!single || FormatOfPath(name) != FileFormat::kSafetensors) return false;
      return IsVariant(name) || name.starts_with("model-");
    };
    std::set<std::string> shards;
    for (const std::string& name : names) {
      const fs::file_status status = fs::status(folder / name, error);
      if (IsOtherWeights(name) || is_other_set(name) ||
          (fs::exists(status) && !fs::is_regular_file(status))) {
        loaded_.left_out.push_back(name);
      } else if (FormatOfPath(name) == FileFormat::kSafetensors) {
        shards.insert(name);
      } else {
        absl::Status read = LoadWhole(folder / name);
        if (read.ok() && IsIndex(name)) read = ReadIndex(name);
        FERRY_RETURN_IF_ERROR(WithContext(Quoted(name), read));
      }
    }
    if (shards.empty() && indexed_.empty())
      return Invalid("the folder has no .safetensors file; subfolders are not searched");
    return LoadShards(folder, shards);
  }

  absl::Status LoadShards(const fs::path& folder, const std::set<std::string>& present) {
    std::set<std::string> wanted;
    for (const auto& [tensor, file] : indexed_) wanted.insert(file);
    for (const std::string& name : wanted) {
      if (!present.contains(name))
        return Invalid("the index names the shard ", Quoted(name), ", which is not in the folder");
    }
    for (const std::string& name : present) {
      if (!wanted.empty() && !wanted.contains(name)) {
        loaded_.left_out.push_back(name);
      } else {
        FERRY_RETURN_IF_ERROR(WithContext(Quoted(name), LoadShard(folder / name)));
      }
    }
    for (const auto& [tensor, file] : indexed_) {
      if (!files_.contains(tensor))
        return Invalid("the index names the tensor ", Quoted(tensor), ", which is not in ",
                       Quoted(file));
    }
    return absl::OkStatus();
  }

  LoadedModel loaded_;
  uint64_t total_ = 0;
  std::map<std::string, std::string> files_;    // Where each tensor is.
  std::map<std::string, std::string> indexed_;  // Where the index says that it is.
};

}  // namespace

uint64_t Model::TensorBytes() const {
  uint64_t size = 0;
  for (const auto& [name, tensor] : tensors) size += tensor.byte_size();
  return size;
}

absl::StatusOr<LoadedModel> LoadModel(const std::string& path) { return Loader().Load(path); }

}  // namespace tensorferry
