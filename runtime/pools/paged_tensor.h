// Paged tensors, which both ends of a pool use.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "dataplane/wire/payload.h"
#include "devices/locator.h"
#include "proto/peer.pb.h"
#include "tensor/block_index.h"
#include "tensor/box.h"
#include "tensorferry/pool.h"

namespace tensorferry {

// A checked tensor, one dimension of which counts blocks.
struct PagedTensor {
  static absl::StatusOr<std::vector<PagedTensor>> From(const TensorGroup& group, int block_dim,
                                                       Access access, Locator& locator);

  int64_t block_count() const { return view.shape[block_dim]; }
  absl::Status CheckIndex(const BlockIndex& index) const;
  // Appends `part` of each of those blocks. `part` spans all the blocks.
  absl::Status AppendTo(Payload& payload, const Box& part,
                        const std::shared_ptr<const BlockIndex>& index) const;

  std::string name;
  TensorView view;
  size_t block_dim;
  MutableBytes extent;
  Gpu* gpu;
};

// Adds the layer's name to an error, if it has one.
absl::Status InLayer(std::string_view name, const absl::Status& status);

// The part of a layer that `slices` select.
absl::StatusOr<Box> ApplySlices(const Dims& shape, int block_dim, std::span<const DimRange> slices);

// Fails if a destination's index names a block twice.
absl::Status CheckDistinct(const BlockIndex& index);

}  // namespace tensorferry
