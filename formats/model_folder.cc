#include "formats/model_folder.h"

#include <algorithm>
#include <climits>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"
#include "formats/tensor_file.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

using Names = std::set<std::string>;

constexpr size_t kMaxEntries = 100'000;
constexpr uint64_t kMaxIndexSize = 1 << 30;

// The file names that loaders look for, each with the names of the same weights in other formats.
const std::map<std::string, Names>& StandardStems() {
  static const auto* const kStems = new std::map<std::string, Names>{
      {"model", {"consolidated", "flax_model", "pytorch_model", "rust_model", "tf_model"}},
      {"diffusion_pytorch_model", {"diffusion_flax_model"}},
      {"adapter_model", {}}};
  return *kStems;
}

// "model" of model.fp16.safetensors and of model-00001-of-00002.safetensors.
std::string StemOf(const std::string& name) {
  return name.substr(0, std::min(name.find('.'), name.find("-0")));
}

bool IsShard(const std::string& name) { return FormatOfPath(name) == FileFormat::kSafetensors; }

// Also a variant's, such as model.safetensors.index.fp16.json.
bool IsIndex(const std::string& name) {
  const std::string lower = absl::AsciiStrToLower(name);
  return absl::StrContains(lower, ".safetensors.index.") && lower.ends_with(".json");
}

bool IsWeightsOrIndex(const std::string& name) {
  for (const char* ending : {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data",
                             ".ot", ".pt", ".pth", ".tflite"}) {
    if (absl::EndsWithIgnoreCase(name, ending) ||
        absl::StrContains(name, absl::StrCat(ending, ".index."))) {
      return true;
    }
  }
  return IsShard(name) || IsIndex(name);
}

// Returns the index's map from tensor names to shard files.
absl::StatusOr<std::map<std::string, std::string>> ReadIndex(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read it");
  if (size > kMaxIndexSize) return Invalid("an index may take ", FormatByteSize(kMaxIndexSize));
  std::ifstream file(path, std::ios::binary);
  if (!file.is_open()) return ErrnoError("cannot open it");
  nlohmann::json index;
  try {
    index = nlohmann::json::parse(file);
  } catch (const nlohmann::json::parse_error& bad) {
    return Invalid("it is not valid JSON at byte ", bad.byte);
  } catch (const std::exception&) {
    return Invalid("it cannot be read as JSON");
  }
  const auto map = index.is_object() ? index.find("weight_map") : index.end();
  if (map == index.end() || !map->is_object()) return Invalid("it is not JSON with a weight_map");
  std::map<std::string, std::string> files;
  for (const auto& [tensor, name] : map->items()) {
    if (!name.is_string()) return Invalid("it gives no file for ", Quoted(tensor));
    files[tensor] = fs::path(name.get<std::string>()).lexically_normal();
  }
  return files;
}

class ModelFileChooser {
 public:
  explicit ModelFileChooser(fs::path root) : root_(std::move(root)) {}

  absl::StatusOr<ChosenFiles> Choose() && {
    FERRY_RETURN_IF_ERROR(AddFolder(""));
    if (chosen_.weights.empty()) return Invalid("the folder has no .safetensors file");
    for (const Names* paths : {&chosen_.weights, &chosen_.others}) {
      for (const std::string& path : *paths) {
        std::error_code error;
        chosen_.bytes += fs::file_size(root_ / path, error);
        if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + Quoted(path));
      }
    }
    std::sort(chosen_.left_out.begin(), chosen_.left_out.end());
    return std::move(chosen_);
  }

 private:
  // `folder` ends in a slash, or is empty.
  absl::Status AddFolder(const std::string& folder) {
    std::error_code error;
    const fs::path real = fs::canonical(root_ / folder, error);
    if (!error && !ancestors_.insert(real).second)
      return Invalid("the link ", Quoted(folder), " leads to a folder that it is in");
    Names files;
    Names subfolders;
    for (fs::directory_iterator entry(root_ / folder, error), end; entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      if (name.starts_with('.')) continue;
      if (++entries_ > kMaxEntries)
        return Invalid("it has more than ", kMaxEntries, " files and folders, which is the limit");
      std::error_code broken_link;  // An error only if that file is chosen.
      const fs::file_status status = entry->status(broken_link);
      if (fs::is_directory(status)) {
        subfolders.insert(name);
      } else if (fs::is_regular_file(status) || !fs::exists(status)) {
        files.insert(name);
      } else {
        chosen_.left_out.push_back(folder + name);
      }
    }
    if (error) return absl::ErrnoToStatus(error.value(), "cannot list " + Quoted("./" + folder));
    if (!folder.empty() && files.empty() && subfolders.empty())
      chosen_.empty_folders.insert(folder.substr(0, folder.size() - 1));
    FERRY_RETURN_IF_ERROR(AddFiles(folder, files));
    for (const std::string& name : subfolders)
      FERRY_RETURN_IF_ERROR(AddFolder(folder + name + "/"));
    ancestors_.erase(real);
    return absl::OkStatus();
  }

  absl::Status AddFiles(const std::string& folder, const Names& names) {
    // Like the loaders, prefer a single file with a standard name, and then that name's index.
    Names preferred;
    Names superseded;  // Stems whose other files are further copies.
    for (const auto& [stem, aliases] : StandardStems()) {
      std::string name = stem + ".safetensors";
      if (!names.contains(name)) name += ".index.json";
      if (!names.contains(name)) continue;
      preferred.insert(name);
      superseded.insert(stem);
      superseded.insert(aliases.begin(), aliases.end());
    }
    for (const std::string& name : names) {
      const bool is_superseded = superseded.contains("model") || superseded.contains(StemOf(name));
      if (!IsIndex(name) || (is_superseded && !preferred.contains(name))) continue;
      FERRY_RETURN_IF_ERROR(
          WithContext(Quoted(folder + name), AddIndex(folder, name, names, preferred)));
    }
    const bool indexed = std::any_of(preferred.begin(), preferred.end(), IsIndex);
    for (const std::string& name : names) {
      const bool is_copy =
          !preferred.contains(name) && IsWeightsOrIndex(name) &&
          (superseded.contains(StemOf(name)) || (!preferred.empty() && name.ends_with(".gguf")) ||
           (preferred.contains("model.safetensors") && name.starts_with("model-")));
      // A subfolder goes whole, since the settings above it may choose any of its weights.
      if (is_copy && folder.empty()) {
        chosen_.left_out.push_back(name);
      } else if (IsShard(name) && !is_copy && (!indexed || preferred.contains(name))) {
        chosen_.weights.insert(folder + name);
      } else {
        chosen_.others.insert(folder + name);
      }
    }
    return absl::OkStatus();
  }

  // Adds the index and its shards to `preferred`.
  absl::Status AddIndex(const std::string& folder, const std::string& name, const Names& names,
                        Names& preferred) {
    FERRY_ASSIGN_OR_RETURN(auto files, ReadIndex(root_ / folder / name));
    // Downloading "*.json" leaves such indexes in subfolders that no loader opens.
    if (!folder.empty() && std::none_of(files.begin(), files.end(), [&](const auto& entry) {
          return names.contains(entry.second);
        })) {
      return absl::OkStatus();
    }
    preferred.insert(name);
    for (auto& [tensor, file] : files) {
      if (!names.contains(file) || !IsShard(file))
        return Invalid("the index names the shard ", Quoted(file), ", which is not in the folder");
      preferred.insert(file);
      file.insert(0, folder);
    }
    chosen_.indexes[folder + name] = std::move(files);
    return absl::OkStatus();
  }

  const fs::path root_;
  ChosenFiles chosen_;
  std::set<fs::path> ancestors_;
  size_t entries_ = 0;
};

}  // namespace

absl::StatusOr<ChosenFiles> ChooseFiles(const fs::path& folder) {
  return ModelFileChooser(folder).Choose();
}

absl::Status CheckPlainPath(const std::string& path) {
  for (const absl::string_view part : absl::StrSplit(path, '/')) {
    if (part.empty() || part[0] == '.' || part.size() > NAME_MAX || absl::StrContains(part, '\0') ||
        path.size() >= PATH_MAX) {
      return Invalid("the publisher has a file named ", Quoted(path),
                     ", which is not a plain path within a folder");
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
