#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"

#include "base/status.h"
#include "base/text.h"
#include "formats/model_files.h"
#include "formats/model_folder.h"
#include "formats/model_layout.h"
#include "formats/output_file.h"
#include "formats/safetensors.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

// Further files are closed until Commit, since a process may have only 1,024 descriptors.
constexpr size_t kMaxOpenFiles = 128;

// Each file's bytes in order, by its path within the folder.
using Contents = std::map<std::string, std::vector<Bytes>>;

Bytes BytesOf(std::string_view text) { return std::as_bytes(std::span(text)); }

bool NamesFolder(const std::string& path) {
  std::error_code error;
  return path.ends_with('/') || fs::is_directory(path, error);
}

// The headers and the tensors are two publications, and a program may have replaced the tensors.
absl::StatusOr<Contents> JoinHeadersAndTensors(const Model& model) {
  FERRY_ASSIGN_OR_RETURN(const ModelLayout layout, LayOut(model.headers));
  std::map<std::string_view, const TensorView*> views;
  for (const auto& [name, tensor] : model.tensors) views[name] = &tensor;
  Contents contents;
  for (const auto& [file, tensors] : layout.files) {
    std::vector<Bytes>& parts = contents[file] = {BytesOf(model.headers.at(file))};
    for (const ModelTensor& tensor : tensors) {
      const auto found = views.extract(tensor.name);
      const TensorView* view = found ? found.mapped() : nullptr;
      if (view == nullptr || view->dtype != tensor.dtype || view->shape != tensor.shape) {
        return Error(absl::StatusCode::kDataLoss, "the header of ", Quoted(file),
                     " does not fit the tensor ", Quoted(tensor.name));
      }
      parts.emplace_back(static_cast<const std::byte*>(view->data), tensor.stored.size);
    }
  }
  if (views.empty()) return contents;
  return Error(absl::StatusCode::kDataLoss, "no file's header has the tensor ",
               Quoted(views.begin()->first));
}

// The header of a single file that holds all the model's tensors and metadata.
absl::StatusOr<std::string> MergedHeader(const Model& model) {
  FERRY_ASSIGN_OR_RETURN(ModelLayout layout, LayOut(model.headers));
  for (const auto& [file, tensors] : layout.files) {
    for (const ModelTensor& tensor : tensors) {
      if (tensor.stored.dtype) continue;
      return Invalid("the tensor ", Quoted(tensor.stored.name), " of ", Quoted(file),
                     " is F6, or F4 with an odd last dimension, and cannot be rewritten into "
                     "another file; fetch into a folder");
    }
  }
  if (layout.metadata.empty()) layout.metadata.insert(kPyTorchFormat);
  FERRY_ASSIGN_OR_RETURN(std::string header, MakeSafetensorsHeader(model.tensors, layout.metadata));
  FERRY_RETURN_IF_ERROR(HeaderSize(header, header.size() + model.TensorBytes()).status());
  return header;
}

// The subfolders that the model needs, each after those that it is in.
absl::StatusOr<std::set<std::string>> SubfoldersOf(const Contents& contents,
                                                   const std::set<std::string>& empty_folders) {
  std::set<std::string> folders = empty_folders;
  const auto add_parents = [&](const std::string& path) {
    FERRY_RETURN_IF_ERROR(CheckPlainPath(path));
    for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1))
      folders.insert(path.substr(0, end));
    return absl::OkStatus();
  };
  for (const auto& [path, parts] : contents) FERRY_RETURN_IF_ERROR(add_parents(path));
  for (const std::string& path : empty_folders) FERRY_RETURN_IF_ERROR(add_parents(path));
  for (const std::string& folder : folders) {
    if (contents.contains(folder))
      return Invalid("the publisher has both a file and a folder named ", Quoted(folder));
  }
  return folders;
}

absl::Status CheckCanBeFolder(const fs::path& root, const std::string& subfolder) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(root / subfolder, error);
  if (!fs::exists(status) || fs::is_directory(status)) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "the model has the subfolder ",
               Quoted(subfolder), ", but here that is ",
               fs::is_symlink(status) ? "a link, which may lead out of the folder" : "a file",
               "; move it away, or choose another folder");
}

// Programs that load the folder might take the old weights in place of the new.
absl::Status CheckNoOtherWeights(const fs::path& root, std::set<std::string> folders,
                                 const Contents& contents) {
  std::vector<std::string> others;
  folders.emplace();
  for (const fs::path folder : folders) {
    std::error_code error;
    for (fs::directory_iterator entry(root / folder, error), end; entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      const bool weights = FormatOfPath(name) == FileFormat::kSafetensors ||
                           absl::EndsWithIgnoreCase(name, ".safetensors.index.json");
      if (weights && name[0] != '.' && !contents.contains(folder / name))
        others.push_back(Quoted((folder / name).native()));
    }
  }
  if (others.empty()) return absl::OkStatus();
  std::sort(others.begin(), others.end());
  return Error(absl::StatusCode::kFailedPrecondition,
               "the folder has weights that this model would not replace: ", ListNames(others),
               "; move them away, or choose another folder");
}

absl::StatusOr<std::unique_ptr<OutputFile>> Write(const std::string& path,
                                                  const std::vector<Bytes>& parts,
                                                  OutputFile::Link link) {
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file, OutputFile::Create(path, link));
  uint64_t size = 0;
  for (Bytes part : parts) size += part.size();
  FERRY_RETURN_IF_ERROR(file->Reserve(size));
  for (Bytes part : parts) FERRY_RETURN_IF_ERROR(file->Append(part));
  return file;
}

absl::StatusOr<std::vector<std::string>> StoreFolder(const Model& model, const Contents& contents,
                                                     bool is_whole_model, const fs::path& root) {
  FERRY_ASSIGN_OR_RETURN(const std::set<std::string> folders,
                         SubfoldersOf(contents, model.empty_folders));
  for (const std::string& folder : folders) FERRY_RETURN_IF_ERROR(CheckCanBeFolder(root, folder));
  if (is_whole_model) FERRY_RETURN_IF_ERROR(CheckNoOtherWeights(root, folders, contents));

  std::vector<std::string> paths;
  std::vector<std::unique_ptr<OutputFile>> files;
  for (const auto& [name, parts] : contents) {
    paths.push_back(root / name);
    // A folder's links may lead to files that other models share, as in Hugging Face's cache.
    absl::StatusOr<std::unique_ptr<OutputFile>> file =
        Write(paths.back(), parts, OutputFile::Link::kReplace);
    const absl::Status status =
        file.ok() && files.size() >= kMaxOpenFiles ? (*file)->Close() : file.status();
    FERRY_RETURN_IF_ERROR(WithContext(Printable(paths.back()), status));
    files.push_back(*std::move(file));
  }
  for (const std::string& folder : model.empty_folders) {
    std::error_code error;
    fs::create_directories(root / folder, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot make " + Quoted(folder));
  }
  for (size_t i = 0; i < files.size(); ++i) {
    FERRY_RETURN_IF_ERROR(WithContext(Printable(paths[i]), files[i]->Commit()));
  }
  return paths;
}

}  // namespace

absl::Status CheckModelPath(const std::string& path) {
  if (NamesFolder(path))
    return OutputFile::Create(fs::path(path) / kDefaultModelFile, OutputFile::Link::kReplace)
        .status();
  if (FormatOfPath(path) == FileFormat::kNpy) return Invalid("a model is stored as .safetensors");
  return OutputFile::Create(path).status();
}

absl::StatusOr<std::vector<std::string>> StoreModel(const Model& model, const std::string& path) {
  const bool to_folder =
      NamesFolder(path) || (model.is_folder && FormatOfPath(path) != FileFormat::kSafetensors);
  Contents contents;
  if (!model.headers.empty()) {
    FERRY_ASSIGN_OR_RETURN(contents, JoinHeadersAndTensors(model));
  }
  const bool one_file = contents.size() == 1 && !absl::StrContains(contents.begin()->first, '/');
  std::string header;
  if (contents.empty() || (!to_folder && !one_file)) {
    FERRY_ASSIGN_OR_RETURN(header, MergedHeader(model));
    FERRY_ASSIGN_OR_RETURN(
        contents, JoinHeadersAndTensors(
                      {.tensors = model.tensors, .headers = {{kDefaultModelFile, header}}}));
  }
  if (to_folder) {
    for (const auto& [name, bytes] : model.other_files) {
      if (!contents.emplace(name, std::vector{BytesOf(bytes)}).second)
        return Invalid("the publisher has two files named ", Quoted(name));
    }
    return StoreFolder(model, contents, model.is_folder || model.headers.empty(), path);
  }
  absl::StatusOr<std::unique_ptr<OutputFile>> file =
      Write(path, contents.begin()->second, OutputFile::Link::kFollow);
  FERRY_RETURN_IF_ERROR(
      WithContext(Printable(path), file.ok() ? (*file)->Commit() : file.status()));
  return std::vector{path};
}

}  // namespace tensorferry
