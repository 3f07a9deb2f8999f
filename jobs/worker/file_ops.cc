#include "jobs/worker/file_ops.h"

#include <deque>

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "formats/model_files.h"
#include "formats/safetensors.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {

absl::StatusOr<Batching> Batching::From(const Attrs& args) {
  Batching batching;
  for (const auto& [name, value] : args) {
    if (name == "batch") {
      const int64_t* rows = std::get_if<int64_t>(&value);
      if (rows == nullptr || *rows < 1) return Invalid("batch must be a whole number from 1 up");
      batching.rows = *rows;
    } else if (name == "drop_last") {
      if (!std::holds_alternative<bool>(value)) return Invalid("drop_last must be true or false");
      batching.drop_last = std::get<bool>(value);
    } else {
      return Invalid("the built-in sources take batch and drop_last, not ", Quoted(name));
    }
  }
  if (batching.drop_last && !batching.rows) return Invalid("drop_last needs batch");
  return batching;
}

std::vector<v1::OpSignature> FileOpSignatures() {
  const auto make = [](const char* name, v1::OpSignature::Kind kind) {
    v1::OpSignature signature = SignatureOf(Op{name});
    signature.set_kind(kind);
    return signature;
  };
  return {make(kNpyOp, v1::OpSignature::SOURCE), make(kSafetensorsOp, v1::OpSignature::SOURCE),
          make(kSafetensorsOp, v1::OpSignature::SINK)};
}

absl::Status CheckTaskMemory(uint64_t bytes, size_t allocation_limit) {
  const uint64_t limit = std::min<uint64_t>(allocation_limit, PhysicalMemory());
  if (bytes <= limit) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "it would take ", FormatByteSize(bytes),
               " of memory, and the worker may allocate ", FormatByteSize(limit),
               "; use smaller tasks or batches");
}

// Writes a task's elements as one .safetensors file. The header comes first in the file and
// describes everything, so the elements wait in memory.
absl::Status WriteSafetensors(const FileOpEnv& env, SinkContext& context) {
  const std::string& path = context.path();
  FERRY_RETURN_IF_ERROR(WithContext(Printable(path), env.dirs.Check(path)));
  std::deque<Element> elements;  // `model` points into them.
  Model model;
  uint64_t bytes = 0;
  while (true) {
    FERRY_ASSIGN_OR_RETURN(std::optional<Element> next, context.Next());
    if (!next) break;
    const std::string number = absl::StrCat(elements.size());
    Element& element = elements.emplace_back(*std::move(next));
    const auto add = [&](std::string name, const TensorView& tensor) {
      model.tensors.emplace_back(std::move(name), tensor);
      bytes += tensor.byte_size();
    };
    if (!element.is_group) add(number, element.tensor.view());
    for (const auto& [name, tensor] : element.group)
      add(absl::StrCat(number, "/", name), tensor.view());
    if (std::string& structure = element.structure; !structure.empty()) {
      add(number + kStructureSuffix,
          TensorView(reinterpret_cast<uint8_t*>(structure.data()), {std::ssize(structure)}));
    }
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
