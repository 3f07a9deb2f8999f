#include "formats/model_layout.h"

#include <set>

#include "base/status.h"
#include "base/text.h"
#include "formats/safetensors.h"

namespace tensorferry {
namespace {

using Files = std::map<std::string, TensorFile>;

// With its final slash, or empty at the top.
std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

std::set<std::string> FoldersWithSharedNames(const Files& files) {
  std::set<std::string> folders;
  std::set<std::pair<std::string, std::string_view>> seen;
  for (const auto& [path, file] : files) {
    for (const StoredTensor& tensor : file.tensors) {
      if (!seen.emplace(FolderOf(path), tensor.name).second) folders.insert(FolderOf(path));
    }
  }
  return folders;
}

Metadata MergeMetadata(const Files& files) {
  std::map<std::string_view, std::set<std::string_view>> values;
  for (const auto& [path, file] : files) {
    for (const auto& [key, value] : file.metadata) values[key].insert(value);
  }
  Metadata merged;
  for (const auto& [path, file] : files) {
    for (const auto& [key, value] : file.metadata) {
      merged[values[key].size() == 1 ? key : absl::StrCat(Printable(path), ":", key)] = value;
    }
  }
  return merged;
}

ModelTensor Describe(const std::string& prefix, StoredTensor stored) {
  if (stored.dtype) return {prefix + stored.name, *stored.dtype, stored.shape, std::move(stored)};
  // Under its own name, a program would take the bytes for the tensor.
  return {prefix + stored.name + ":bytes",
          DType::kUInt8,
          {static_cast<int64_t>(stored.size)},
          std::move(stored)};
}

}  // namespace

absl::StatusOr<ModelLayout> LayOut(const FileBytes& headers) {
  Files files;
  for (const auto& [path, header] : headers) {
    if (header.size() < 10 || !IsSafetensors(header) ||
        SafetensorsHeaderSize(header).value_or(0) != header.size()) {
      return Error(absl::StatusCode::kDataLoss, "the header of ", Quoted(path), " is damaged");
    }
    FERRY_ASSIGN_OR_RETURN(files[path], ParseSafetensorsHeader(header));
  }
  const std::set<std::string> shared = FoldersWithSharedNames(files);
  ModelLayout layout{{}, MergeMetadata(files)};
  std::map<std::string, std::string_view> owners;
  for (auto& [path, file] : files) {
    const std::string prefix =
        Printable(shared.contains(FolderOf(path)) ? path + "/" : FolderOf(path));
    std::vector<ModelTensor>& tensors = layout.files[path];
    for (StoredTensor& stored : file.tensors) {
      const std::string& name = tensors.emplace_back(Describe(prefix, std::move(stored))).name;
      if (const auto [other, is_new] = owners.emplace(name, path); !is_new) {
        return Invalid("tensors of ", Quoted(other->second), " and ", Quoted(path),
                       " would both be named ", Quoted(name));
      }
    }
  }
  return layout;
}

}  // namespace tensorferry
