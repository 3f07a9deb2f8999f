#include "runtime/weights/fetch/read_plan.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "absl/container/node_hash_map.h"

#include "tensor/box_index.h"

namespace tensorferry {
namespace {

// Up to this many shards of a tensor are simply tried one by one.
constexpr size_t kFewShards = 16;

// A shard that overlaps a needed box, and the best source that has it.
struct Candidate {
  const Box& box() const { return holding->spec->box; }

  uint32_t source;
  const TensorCatalog::Holding* holding;
};

// Where to cut `box` in two, so that each side has about half of the candidates' edges.
std::optional<std::pair<size_t, int64_t>> FindCut(const Box& box,
                                                  const std::vector<Candidate>& candidates) {
  std::optional<std::pair<size_t, int64_t>> cut;
  size_t most = 0;
  for (size_t dim = 0; dim < box.shape.size(); ++dim) {
    std::vector<int64_t> edges;
    for (const Candidate& each : candidates) {
      if (each.box().offset[dim] > box.offset[dim]) edges.push_back(each.box().offset[dim]);
      if (each.box().end(dim) < box.end(dim)) edges.push_back(each.box().end(dim));
    }
    if (edges.size() <= most) continue;
    most = edges.size();
    std::ranges::nth_element(edges, edges.begin() + std::ssize(edges) / 2);
    cut = {dim, edges[most / 2]};
  }
  return cut;
}

class Planner {
 public:
  Planner(std::vector<PlanSource> sources, size_t layout_count)
      : sources_(std::move(sources)), by_layout_(layout_count) {
    for (uint32_t i = 0; i < sources_.size(); ++i) by_layout_[sources_[i].layout].push_back(i);
    plan_.by_source.resize(sources_.size());
  }

  void Add(const Target& target, const Piece& need);
  ReadPlan Take() { return std::move(plan_); }

 private:
  bool IsBetter(uint32_t a, uint32_t b) const {
    return std::tie(sources_[a].tier, sources_[a].load, a) <
           std::tie(sources_[b].tier, sources_[b].load, b);
  }
  // The places of the target's holdings that may overlap `box`.
  std::vector<uint32_t> HoldingsNear(const Target& target, const Box& box);
  // The candidates overlap the piece, and the best come first.
  void Cover(const Piece& piece, const std::vector<Candidate>& candidates);

  std::vector<PlanSource> sources_;
  std::vector<std::vector<uint32_t>> by_layout_;
  absl::node_hash_map<const TensorCatalog::Holdings*, BoxIndex> indexes_;
  ReadPlan plan_;
};

std::vector<uint32_t> Planner::HoldingsNear(const Target& target, const Box& box) {
  const TensorCatalog::Holdings& holdings = *target.published;
  if (holdings.size() <= kFewShards) {
    std::vector<uint32_t> all(holdings.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  auto index = indexes_.find(&holdings);
  if (index == indexes_.end()) {
    static const auto* const kEmpty = new Box{{0}, {0}};  // For a shard of another rank.
    std::vector<const Box*> boxes;
    for (const TensorCatalog::Holding& holding : holdings) {
      const Box& held = holding.spec->box;
      boxes.push_back(held.shape.size() == box.shape.size() ? &held : kEmpty);
    }
    index = indexes_.try_emplace(&holdings, std::move(boxes)).first;
  }
  return index->second.Overlapping(box);
}

void Planner::Add(const Target& target, const Piece& need) {
  const ShardSpec& wanted = target.shard.spec;
  const auto better = std::bind_front(&Planner::IsBetter, this);
  std::vector<Candidate> candidates;
  uint64_t offered = 0;
  for (const uint32_t place : HoldingsNear(target, need.box)) {
    const TensorCatalog::Holding& holding = (*target.published)[place];
    const ShardSpec& held = *holding.spec;
    const std::vector<uint32_t>& holders = by_layout_[holding.layout];
    if (holders.empty() || held.published_dtype != target.published_dtype ||
        (held.dtype != held.published_dtype && held.dtype != wanted.dtype) ||
        held.global_shape != wanted.global_shape || !held.box.Overlaps(need.box)) {
      continue;
    }
    candidates.push_back({*std::ranges::min_element(holders, better), &holding});
    offered += held.box.CommonVolume(need.box) * holders.size();
  }
  std::ranges::stable_sort(candidates, better, &Candidate::source);
  Cover({need.target, need.box, 0, /*shared=*/offered > need.box.volume()}, candidates);
}

void Planner::Cover(const Piece& piece, const std::vector<Candidate>& candidates) {
  // Subtracting many boxes one by one would take the square of their number.
  const bool is_many = candidates.size() > kFewShards && !candidates[0].box().Contains(piece.box);
  if (const auto cut = is_many ? FindCut(piece.box, candidates) : std::nullopt) {
    const auto [dim, at] = *cut;
    for (const auto& [start, end] :
         {std::pair(piece.box.offset[dim], at), std::pair(at, piece.box.end(dim))}) {
      Piece side = piece;
      side.box.offset[dim] = start;
      side.box.shape[dim] = end - start;
      std::vector<Candidate> near;
      std::ranges::copy_if(candidates, std::back_inserter(near),
                           [&](const Candidate& each) { return each.box().Overlaps(side.box); });
      Cover(side, near);
    }
    return;
  }
  std::vector<Box> missing = {piece.box};
  for (const auto& [source, holding] : candidates) {
    const ShardSpec& held = *holding->spec;
    for (const Box& box : missing) {
      if (!box.Overlaps(held.box)) continue;
      sources_[source].load += box.CommonVolume(held.box) * SizeOf(held.dtype);
      plan_.by_source[source].push_back(
          {piece.target, box.Intersect(held.box), holding->shard, piece.shared, held.dtype});
    }
    Subtract(missing, held.box);
  }
  for (Box& box : missing) plan_.uncovered.push_back({piece.target, std::move(box)});
}

}  // namespace

std::vector<Box> Target::Parts() const {
  if (in_place) return {};
  // A source may have either dtype.
  const size_t element =
      std::max(tensorferry::SizeOf(published_dtype), tensorferry::SizeOf(shard.spec.dtype));
  return Split(shard.spec.box, kMaxPieceSize / element);
}

uint64_t SizeToFill(const std::vector<Target>& targets) {
  uint64_t size = 0;
  for (const Target& target : targets) size += target.in_place ? 0 : target.size();
  return size;
}

std::vector<Piece> PiecesOf(const std::vector<Target>& targets) {
  std::vector<uint32_t> order(targets.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) {
    return targets[a].shard.spec.name < targets[b].shard.spec.name;
  });
  std::vector<Piece> pieces;
  pieces.reserve(targets.size());
  for (uint32_t i : order) {
    for (Box& box : targets[i].Parts()) pieces.push_back({i, std::move(box)});
  }
  return pieces;
}

void SortByName(std::vector<Piece>& pieces, const std::vector<Target>& targets) {
  std::ranges::stable_sort(pieces, {}, [&](const Piece& piece) {
    return std::tie(targets[piece.target].shard.spec.name, piece.box.offset);
  });
}

ReadPlan MakeReadPlan(const std::vector<Target>& targets, const std::vector<Piece>& needed,
                      std::vector<PlanSource> sources, size_t layout_count) {
  Planner planner(std::move(sources), layout_count);
  for (const Piece& need : needed) planner.Add(targets[need.target], need);
  return planner.Take();
}

}  // namespace tensorferry
