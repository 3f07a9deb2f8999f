#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/box.h"
#include "devices/locator.h"
#include "tensorferry/publication.h"

namespace tensorferry {

// What is known of a shard without its memory.
struct ShardSpec {
  std::string name;
  DType dtype = DType::kUInt8;
  Origin origin = Origin::kOther;
  Dims global_shape;
  Box box;
  // The place in its list of the shard with the lowest name among those that are the same memory.
  uint32_t tie = 0;
};

using Manifest = std::vector<ShardSpec>;

// A shard in this worker's memory.
struct LocalShard {
  // The part must lie within its box.
  absl::StatusOr<StridedBytes> BytesOf(const Box& part) const;

  ShardSpec spec;
  TensorView view;
  MutableBytes extent;
  Gpu* gpu = nullptr;
};

// With their ties.
absl::StatusOr<std::vector<LocalShard>> CheckShards(const ShardGroup& group, Access access,
                                                    Locator& locator);
void FindTies(std::vector<LocalShard>& shards);

absl::StatusOr<std::string> EncodeManifest(const std::vector<LocalShard>& shards);
absl::StatusOr<Manifest> DecodeManifest(const std::string& encoded);

}  // namespace tensorferry
