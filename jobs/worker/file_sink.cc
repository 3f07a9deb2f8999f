// Writes a task's elements as one .safetensors file.

#include "base/status.h"
#include "base/text.h"
#include "formats/model_files.h"
#include "formats/safetensors.h"
#include "jobs/worker/file_ops.h"

namespace tensorferry {

// The header comes first in the file and describes everything, so the elements wait in memory.
absl::Status WriteSafetensors(const FileOpEnv& env, SinkContext& context) {
  const std::string& path = context.path();
  FERRY_RETURN_IF_ERROR(WithContext(Printable(path), env.dirs.Check(path)));
  std::vector<Element> elements;
  Model model;
  uint64_t bytes = 0;
  while (true) {
    FERRY_ASSIGN_OR_RETURN(std::optional<Element> next, context.Next());
    if (!next) break;
    const std::string number = absl::StrCat(elements.size());
    const Element& element = elements.emplace_back(*std::move(next));
    const auto add = [&](std::string name, const Tensor& tensor) {
      model.tensors.emplace_back(std::move(name), tensor.view());
      bytes += tensor.view().byte_size();
    };
    if (!element.is_group) add(number, element.tensor);
    for (const auto& [name, tensor] : element.group) add(absl::StrCat(number, "/", name), tensor);
    FERRY_RETURN_IF_ERROR(CheckTaskMemory(bytes, env.allocation_limit));
  }
  FERRY_ASSIGN_OR_RETURN(
      const std::string header,
      MakeSafetensorsHeader(model.tensors,
                            {kPyTorchFormat, {kElementCountKey, absl::StrCat(elements.size())}}));
  // What cannot be read back must not be committed.
  FERRY_RETURN_IF_ERROR(HeaderSize(header, header.size() + bytes).status());
  model.headers["shard.safetensors"] = header;
  return StoreModel(model, path).status();
}

}  // namespace tensorferry
