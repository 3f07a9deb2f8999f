#include "runtime/weights/fetch/tensor_catalog.h"

#include "base/text.h"

namespace tensorferry {

uint32_t TensorCatalog::Add(std::shared_ptr<const Manifest> manifest, size_t expected_layouts) {
  const auto layout = static_cast<uint32_t>(manifests_.size());
  ties_.clear();
  by_name_.reserve(manifest->size());
  for (uint32_t shard = 0; shard < manifest->size(); ++shard) {
    const ShardSpec& spec = (*manifest)[shard];
    // Manifests usually have the same names in the same order.
    const bool in_step = shard < tensors_.size() && tensors_[shard][0].spec->name == spec.name;
    Holdings& tensor = in_step ? tensors_[shard] : FindOrAdd(spec.name);
    // Only now is it likely that every layout has this tensor.
    if (tensor.size() == 2) tensor.reserve(std::min<size_t>(expected_layouts, 16));
    tensor.push_back({layout, shard, &spec});
  }
  manifests_.push_back(std::move(manifest));
  return layout;
}

TensorCatalog::Holdings& TensorCatalog::FindOrAdd(const std::string& name) {
  Holdings*& tensor = by_name_[name];
  if (tensor == nullptr) tensor = &tensors_.emplace_back();
  return *tensor;
}

const TensorCatalog::Holdings* TensorCatalog::Find(std::string_view name) const {
  const auto found = by_name_.find(Absl(name));
  return found == by_name_.end() ? nullptr : found->second;
}

const std::string& TensorCatalog::TieOf(const Holdings& tensor) const {
  const std::string*& tie = ties_[&tensor];
  if (tie == nullptr) tie = &FindTie(tensor);
  return *tie;
}

const std::string& TensorCatalog::FindTie(const Holdings& tensor) const {
  const auto tie_of = [this](const Holding& holding) -> const std::string& {
    return (*manifests_[holding.layout])[holding.spec->tie].name;
  };
  const std::string& tie = tie_of(tensor[0]);
  for (const Holding& holding : tensor) {
    if (tie_of(holding) != tie) return holding.spec->name;
  }
  const std::string& own = tensor[0].spec->name;
  return tie == own || Find(tie)->size() == tensor.size() ? tie : own;
}

}  // namespace tensorferry
