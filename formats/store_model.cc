#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"

#include "base/status.h"
#include "base/text.h"
#include "formats/model_files.h"
#include "formats/output_file.h"
#include "formats/safetensors.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

constexpr char kUsualName[] = "model.safetensors";

using Tensors = std::map<std::string_view, const TensorView*>;

bool NamesFolder(const std::string& path) {
  std::error_code error;
  return path.ends_with('/') || fs::is_directory(path, error);
}

// The names come from another worker.
absl::Status CheckFileName(const std::string& name) {
  if (!name.empty() && name[0] != '.' && name.find_first_of(std::string("/\0", 2)) == name.npos) {
    return absl::OkStatus();
  }
  return Invalid("the publisher has a file named ", Quoted(name), ", which is not a plain name");
}

// Programs that load the folder might take the old weights in place of the new.
absl::Status CheckNoOtherWeights(const fs::path& folder, const Model& model) {
  std::error_code error;
  std::vector<std::string> others;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    const bool weights = FormatOfPath(name) == FileFormat::kSafetensors ||
                         absl::EndsWithIgnoreCase(name, ".safetensors.index.json");
    if (weights && name[0] != '.' && !model.heads.contains(name)) others.push_back(Quoted(name));
  }
  if (others.empty()) return absl::OkStatus();
  std::sort(others.begin(), others.end());
  return Error(absl::StatusCode::kFailedPrecondition,
               "the folder has weights that this model would "
               "not replace: ",
               ListNames(others), "; move them away, or choose another folder");
}

absl::StatusOr<std::vector<Bytes>> PartsOf(const std::string& name, std::string_view head,
                                           const Tensors& tensors) {
  std::vector<Bytes> parts = {std::as_bytes(std::span(head))};
  if (FormatOfPath(name) != FileFormat::kSafetensors) return parts;
  if (head.size() < 10 || !IsSafetensors(head)) return absl::DataLossError("its header is damaged");
  FERRY_ASSIGN_OR_RETURN(const TensorFile contents, ParseSafetensorsHeader(head));
  for (const StoredTensor& stored : contents.tensors) {
    const auto found = tensors.find(stored.name);
    if (found == tensors.end() || found->second->byte_size() != stored.size) {
      return Error(absl::StatusCode::kDataLoss, "its header does not fit the tensor ",
                   Quoted(stored.name));
    }
    parts.emplace_back(static_cast<const std::byte*>(found->second->data), stored.size);
  }
  return parts;
}

absl::StatusOr<std::unique_ptr<OutputFile>> Write(const std::string& path, const std::string& name,
                                                  std::string_view head, const Tensors& tensors,
                                                  bool in_folder) {
  FERRY_RETURN_IF_ERROR(CheckFileName(name));
  FERRY_ASSIGN_OR_RETURN(const std::vector<Bytes> parts, PartsOf(name, head, tensors));
  // A folder's links may lead to files that other models share, as in Hugging Face's cache.
  using enum OutputFile::Link;
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file,
                         OutputFile::Create(path, in_folder ? kReplace : kFollow));
  uint64_t size = 0;
  for (Bytes part : parts) size += part.size();
  FERRY_RETURN_IF_ERROR(file->Reserve(size));
  for (Bytes part : parts) FERRY_RETURN_IF_ERROR(file->Append(part));
  return file;
}

}  // namespace

absl::Status CheckModelPath(const std::string& path) {
  if (NamesFolder(path))
    return OutputFile::Create(fs::path(path) / kUsualName, OutputFile::Link::kReplace).status();
  if (FormatOfPath(path) == FileFormat::kNpy) return Invalid("a model is stored as .safetensors");
  return OutputFile::Create(path).status();
}

absl::StatusOr<std::vector<std::string>> StoreModel(const Model& model, const std::string& path) {
  const bool to_folder =
      NamesFolder(path) || (model.is_folder && FormatOfPath(path) != FileFormat::kSafetensors);
  Model stored{model.is_folder, {}, model.heads};
  std::string own_header;
  if (model.heads.empty() || (!to_folder && (model.is_folder || model.heads.size() > 1))) {
    FERRY_ASSIGN_OR_RETURN(own_header, MakeSafetensorsHeader(model.tensors));
    stored.heads = {{kUsualName, own_header}};
  }
  if (to_folder && (model.is_folder || model.heads.empty()))
    FERRY_RETURN_IF_ERROR(CheckNoOtherWeights(path, stored));

  Tensors tensors;
  for (const auto& [name, tensor] : model.tensors) tensors[name] = &tensor;
  std::vector<std::string> paths;
  std::vector<std::unique_ptr<OutputFile>> files;
  for (const auto& [name, head] : stored.heads) {
    paths.push_back(to_folder ? (fs::path(path) / name).string() : path);
    absl::StatusOr<std::unique_ptr<OutputFile>> file =
        Write(paths.back(), name, head, tensors, to_folder);
    if (!file.ok()) return WithContext(Printable(paths.back()), file.status());
    files.push_back(*std::move(file));
  }
  for (size_t i = 0; i < files.size(); ++i) {
    FERRY_RETURN_IF_ERROR(WithContext(Printable(paths[i]), files[i]->Commit()));
  }
  return paths;
}

}  // namespace tensorferry
