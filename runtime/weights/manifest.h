#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "devices/locator.h"
#include "proto/peer.pb.h"
#include "tensor/box.h"
#include "tensorferry/publication.h"

namespace tensorferry {

// A shard's description, without its memory.
struct ShardSpec {
  std::string name;
  DType dtype = DType::kUInt8;
  Origin origin = Origin::kOther;
  Dims global_shape;
  Box box;
  // Shards that are the same memory are tied. This is the index of the one with the lowest name.
  uint32_t tie = 0;
  DType published_dtype = dtype;  // It differs in a reader that serves what it has cast.
};

using Manifest = std::vector<ShardSpec>;

// A shard in this worker's memory.
struct LocalShard {
  // `part` must lie within the shard's box.
  absl::StatusOr<StridedBytes> BytesOf(const Box& part) const;
  StridedBytes bytes() const;

  ShardSpec spec;
  TensorView view;
  MutableBytes extent;
  Gpu* gpu = nullptr;
};

// Whether two shards with one address are the same part of a tensor, laid out alike.
bool HaveSameLayout(const LocalShard& a, const LocalShard& b);

// Checks a caller's shards, and finds their ties.
absl::StatusOr<std::vector<LocalShard>> CheckShards(const ShardGroup& group, Access access,
                                                    Locator& locator);
// Fails if a fetch's destinations overlap, unless they are tied shards.
absl::Status CheckApart(const std::vector<LocalShard>& shards);
void FindTies(std::vector<LocalShard>& shards);

absl::StatusOr<std::string> EncodeManifest(const std::vector<LocalShard>& shards);
absl::StatusOr<Manifest> DecodeManifest(const std::string& encoded);

// True also if they are the same.
bool CanCast(DType from, DType to);

// The error of a source whose program has written to borrowed memory.
absl::Status ChangedSinceOffered(const std::string& name);

inline constexpr size_t kMaxPiecesInCall = 4096;
// Pieces and the batches that carry them are at most this large, so that readers can pass them on
// early, and losing a source repeats little.
inline constexpr uint64_t kMaxPieceSize = 8 << 20;

// `shard` is an index into the owner's manifest.
void AddPiece(v1::ReadShards& pieces, uint32_t shard, const Box& box);

}  // namespace tensorferry
