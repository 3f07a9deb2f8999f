// Cuts a fetch's targets into pieces, and chooses a source for each.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "runtime/weights/fetch/tensor_catalog.h"

namespace tensorferry {

// A shard that a fetch fills.
struct Target {
  // In the published dtype.
  uint64_t SizeOf(const Box& part) const {
    return part.volume() * tensorferry::SizeOf(published_dtype);
  }
  uint64_t size() const { return SizeOf(shard.spec.box); }
  // The boxes that its pieces are cut from.
  std::vector<Box> Parts() const;

  LocalShard shard;
  const TensorCatalog::Holdings* published;
  DType published_dtype = (*published)[0].spec->published_dtype;
  // Other published tensors that the reader wants in this same memory, so they must be equal.
  std::vector<const TensorCatalog::Holdings*> tied_tensors = {};
  bool in_place = false;  // An earlier fetch has filled it, so it has no pieces.
};

// A part of a target, placed in the whole tensor.
struct Piece {
  uint32_t target;
  Box box;
  uint32_t source_shard = 0;  // Once it has a source.
  bool shared = false;        // Published shards overlap within the part that this was cut from.
  DType dtype = {};           // The source's. It is the target's if that source has cast it.
};

struct PlanSource {
  uint32_t layout;
  int64_t tier = 0;   // A source is used only for what none of a lower tier has.
  uint64_t load = 0;  // Within a tier, the one with the least so far gets the next piece.
};

struct ReadPlan {
  std::vector<std::deque<Piece>> by_source;
  std::vector<Piece> uncovered;
};

// Of the targets that are not in place, in their published dtypes.
uint64_t SizeToFill(const std::vector<Target>& targets);

// In order of name, which every reader shares, so that one can follow close behind another.
std::vector<Piece> PiecesOf(const std::vector<Target>& targets);
void SortByName(std::vector<Piece>& pieces, const std::vector<Target>& targets);

ReadPlan MakeReadPlan(const std::vector<Target>& targets, const std::vector<Piece>& needed,
                      std::vector<PlanSource> sources, size_t layout_count);

}  // namespace tensorferry
