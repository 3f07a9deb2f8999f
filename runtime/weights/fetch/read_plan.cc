#include "runtime/weights/fetch/read_plan.h"

#include <algorithm>
#include <numeric>

namespace tensorferry {
namespace {

// Of boxes that overlap. Unlike Intersect, it builds nothing.
uint64_t CommonVolume(const Box& a, const Box& b) {
  uint64_t volume = 1;
  for (size_t dim = 0; dim < a.shape.size(); ++dim) {
    volume *= std::min(a.end(dim), b.end(dim)) - std::max(a.offset[dim], b.offset[dim]);
  }
  return volume;
}

}  // namespace

std::vector<Piece> PiecesOf(const std::vector<Target>& targets) {
  std::vector<uint32_t> order(targets.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) {
    return targets[a].shard.spec.name < targets[b].shard.spec.name;
  });
  std::vector<Piece> pieces;
  pieces.reserve(targets.size());
  for (uint32_t i : order) {
    if (targets[i].in_place) continue;
    const uint64_t most = kMaxPieceSize / SizeOf(targets[i].published_dtype);
    for (Box& box : Split(targets[i].shard.spec.box, most)) pieces.push_back({i, std::move(box)});
  }
  return pieces;
}

ReadPlan MakeReadPlan(const std::vector<Target>& targets, const std::vector<Piece>& needed,
                      std::vector<PlanSource> sources, size_t layout_count) {
  std::vector<std::vector<uint32_t>> by_layout(layout_count);
  for (uint32_t i = 0; i < sources.size(); ++i) by_layout[sources[i].layout].push_back(i);
  const auto better = [&](uint32_t a, uint32_t b) {
    return std::tie(sources[a].tier, sources[a].load, a) <
           std::tie(sources[b].tier, sources[b].load, b);
  };

  ReadPlan plan{std::vector<std::deque<Piece>>(sources.size()), {}};
  std::vector<std::pair<uint32_t, const TensorCatalog::Holding*>> candidates;
  std::vector<Box> missing;
  for (const Piece& need : needed) {
    const Target& target = targets[need.target];
    candidates.clear();
    uint64_t offered = 0;
    for (const TensorCatalog::Holding& holding : *target.published) {
      const std::vector<uint32_t>& holders = by_layout[holding.layout];
      if (holders.empty() || holding.spec->dtype != target.published_dtype ||
          holding.spec->global_shape != target.shard.spec.global_shape ||
          !holding.spec->box.Overlaps(need.box)) {
        continue;
      }
      candidates.emplace_back(*std::min_element(holders.begin(), holders.end(), better), &holding);
      offered += CommonVolume(holding.spec->box, need.box) * holders.size();
    }
    std::sort(candidates.begin(), candidates.end(),
              [&](const auto& a, const auto& b) { return better(a.first, b.first); });

    const bool shared = offered > need.box.volume();
    missing.assign(1, need.box);
    for (const auto& [source, holding] : candidates) {
      for (const Box& box : missing) {
        if (!box.Overlaps(holding->spec->box)) continue;
        Piece piece{need.target, box.Intersect(holding->spec->box), holding->shard, shared};
        sources[source].load += piece.box.volume() * SizeOf(holding->spec->dtype);
        plan.by_source[source].push_back(std::move(piece));
      }
      Subtract(missing, holding->spec->box);
    }
    for (Box& box : missing) plan.uncovered.push_back({need.target, std::move(box)});
  }
  return plan;
}

}  // namespace tensorferry
