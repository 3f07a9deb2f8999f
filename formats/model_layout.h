// Gives the tensors of a model's files unique names, and merges their metadata. `publish` and
// `fetch` each compute this from the files' headers.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "formats/model_files.h"

namespace tensorferry {

struct ModelTensor {
  // The stored name, prefixed by its subfolder, or by its file if that folder's files share names.
  std::string name;
  DType dtype;  // Elements that no DType describes are flat bytes, whose name ends in ":bytes".
  Dims shape;
  StoredTensor stored;
};

struct ModelLayout {
  std::map<std::string, std::vector<ModelTensor>> files;  // By path, and then by offset.
  Metadata metadata;  // Of all files. A key on which they differ is "PATH:KEY" for each.
};

absl::StatusOr<ModelLayout> LayOut(const FileBytes& headers);

}  // namespace tensorferry
