#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "runtime/weights/manifest.h"

namespace tensorferry {

// An index over the manifests of one version instance: for each tensor, the shards of it in each
// layout. A fetch's Sources owns it.
class TensorCatalog {
 public:
  struct Holding {
    uint32_t layout;  // As numbered by Add.
    uint32_t shard;   // Its index in that manifest.
    const ShardSpec* spec;
  };
  using Holdings = absl::InlinedVector<Holding, 2>;  // Never empty.

  // Returns the layout's number. What Find has returned stays valid.
  uint32_t Add(std::shared_ptr<const Manifest> manifest, size_t expected_layouts);
  size_t layout_count() const { return manifests_.size(); }

  // In order of first appearance.
  const std::deque<Holdings>& tensors() const { return tensors_; }
  // Null if there is none.
  const Holdings* Find(std::string_view name) const;
  // The lowest name that is tied to the tensor in every layout; usually the tensor's own.
  const std::string& TieOf(const Holdings& tensor) const;

 private:
  // `name` must outlive the catalog.
  Holdings& FindOrAdd(const std::string& name);
  const std::string& FindTie(const Holdings& tensor) const;

  std::vector<std::shared_ptr<const Manifest>> manifests_;
  std::deque<Holdings> tensors_;
  absl::flat_hash_map<absl::string_view, Holdings*> by_name_;
  // TieOf's answers, since each takes a look at every shard of the tensor.
  mutable absl::flat_hash_map<const Holdings*, const std::string*> ties_;
};

}  // namespace tensorferry
