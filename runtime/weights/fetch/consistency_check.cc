#include "runtime/weights/fetch/consistency_check.h"

#include <algorithm>
#include <map>
#include <optional>
#include <span>

#include "base/text.h"
#include "tensor/box_index.h"
#include "tensor/overlap.h"

namespace tensorferry {
namespace {

// Asks a fetch's sources for the checksums of pieces, all at once, on the fetch's thread.
class ChecksumQueries {
 public:
  ChecksumQueries(const MemberContext& member, Sources& sources)
      : member_(member), sources_(sources) {}

  // Returns the query's number. `source` must last until Run returns.
  size_t Add(const v1::Source& source, uint32_t shard, const Box& box, bool sampled);
  // A source that fails is ruled out, and its queries have no result.
  absl::Status Run(const WaitLimit& wait_limit);
  const std::optional<uint64_t>& result(size_t query) const { return results_[query]; }

 private:
  struct Batch {
    const v1::Source* source;
    v1::PeerRequest request = {};
    std::vector<size_t> queries = {};
  };

  const MemberContext& member_;
  Sources& sources_;
  std::map<std::pair<uint64_t, bool>, std::vector<Batch>> batches_;  // By offer and `sampled`.
  std::vector<std::optional<uint64_t>> results_;
};

size_t ChecksumQueries::Add(const v1::Source& source, uint32_t shard, const Box& box,
                            bool sampled) {
  std::vector<Batch>& batches = batches_[{source.offer().id(), sampled}];
  if (batches.empty() || batches.back().queries.size() == kMaxPiecesInCall) {
    v1::ChecksumShards& asked =
        *batches.emplace_back(Batch{&source}).request.mutable_checksum_shards();
    *asked.mutable_pieces()->mutable_fetch() = sources_.AttachTo(source);
    asked.set_sampled(sampled);
  }
  AddPiece(*batches.back().request.mutable_checksum_shards()->mutable_pieces(), shard, box);
  batches.back().queries.push_back(results_.size());
  results_.emplace_back();
  return results_.size() - 1;
}

absl::Status ChecksumQueries::Run(const WaitLimit& wait_limit) {
  const auto take = [this](const Batch& batch, const PeerCall& call) {
    if (!call.status().ok()) return sources_.NoteFailure(*batch.source, call.status());
    v1::Checksums sums;
    if (!sums.ParseFromString(call.answer()) ||
        sums.of_pieces_size() != std::ssize(batch.queries)) {
      return sources_.NoteFailure(*batch.source,
                                  absl::DataLossError("its checksums are malformed"));
    }
    for (int i = 0; i < sums.of_pieces_size(); ++i) results_[batch.queries[i]] = sums.of_pieces(i);
  };
  CallWaiter calls(member_);
  for (const auto& [key, batches] : batches_) {
    for (const Batch& batch : batches) {
      calls.Add(member_.MakeCall(batch.request), batch.source->member(),
                std::bind_front(take, std::cref(batch)));
    }
  }
  return calls.AwaitAll(wait_limit, "checksums were still to come from ", "");
}

// One publisher's shard of a tensor.
struct PublishedShard {
  const v1::Source* publisher;
  uint32_t shard;
  const Box* box;
};

// Calls visit(a, b) for each two groups whose boxes overlap, and visit(a, {}) for each group of
// several shards. A group is the shards that have the same box.
template <typename Visit>
void ForEachOverlap(std::vector<PublishedShard>& held, Visit visit) {
  const auto before = [](const PublishedShard& a, const PublishedShard& b) {
    return std::tie(a.box->offset, a.box->shape) < std::tie(b.box->offset, b.box->shape);
  };
  if (!std::ranges::is_sorted(held, before)) std::ranges::stable_sort(held, before);
  std::vector<std::span<const PublishedShard>> groups;
  std::vector<const Box*> boxes;
  for (auto first = held.begin(), last = first; first != held.end(); first = last) {
    while (last != held.end() && *last->box == *first->box) ++last;
    groups.emplace_back(first, last);
    boxes.push_back(first->box);
  }
  const BoxIndex index(boxes);
  for (uint32_t i = 0; i < groups.size(); ++i) {
    if (groups[i].size() > 1) visit(groups[i], std::span<const PublishedShard>());
    for (const uint32_t other : index.Overlapping(*boxes[i])) {
      if (other > i) visit(groups[i], groups[other]);
    }
  }
}

// A box that several shards have.
struct Overlap {
  const std::string* name;
  Box box;
  std::vector<std::pair<const v1::Source*, size_t>> queries = {};
};

absl::Status CheckChecksumsAgree(const Overlap& overlap, const ChecksumQueries& queries) {
  const std::pair<const v1::Source*, size_t>* first = nullptr;
  for (const auto& each : overlap.queries) {
    if (!queries.result(each.second)) continue;
    if (first == nullptr) first = &each;
    if (queries.result(each.second) == queries.result(first->second)) continue;
    return Invalid(first->first->member(), " and ", each.first->member(),
                   " have published different values for ", Quoted(*overlap.name),
                   overlap.box.ToString(),
                   "; if each has its own part of that tensor, say which with Shard");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CompareOverlaps(const MemberContext& member, Sources& sources,
                             const std::vector<Target>& targets,
                             const std::vector<Assignment>& assignments,
                             const WaitLimit& wait_limit) {
  const std::vector<std::vector<const v1::Source*>> publishers = sources.PublishersByLayout();
  std::vector<bool> compared(targets.size());
  for (const Assignment& assignment : assignments) {
    if (assignment.source.offer().replica()) continue;
    for (const Piece& piece : assignment.pieces) {
      if (piece.shared) compared[piece.target] = true;
    }
  }
  std::vector<uint32_t> order;
  for (uint32_t i = 0; i < targets.size(); ++i) {
    if (compared[i]) order.push_back(i);
  }
  std::ranges::stable_sort(order, {}, [&](uint32_t i) { return targets[i].published; });

  ChecksumQueries queries(member, sources);
  std::vector<Overlap> overlaps;
  std::vector<PublishedShard> held;
  for (auto first = order.begin(), last = first; first != order.end(); first = last) {
    const TensorCatalog::Holdings& tensor = *targets[*first].published;
    while (last != order.end() && targets[*last].published == &tensor) ++last;
    held.clear();
    for (const TensorCatalog::Holding& holding : tensor) {
      if (holding.spec->box.volume() == 0) continue;
      for (const v1::Source* publisher : publishers[holding.layout]) {
        held.push_back({publisher, holding.shard, &holding.spec->box});
      }
    }
    if (held.size() < 2) continue;
    std::vector<const Box*> wanted_boxes;
    for (auto i = first; i != last; ++i) wanted_boxes.push_back(&targets[*i].shard.spec.box);
    const BoxIndex wanted(std::move(wanted_boxes));
    ForEachOverlap(held, [&](std::span<const PublishedShard> a, std::span<const PublishedShard> b) {
      const Box box = b.empty() ? *a[0].box : a[0].box->Intersect(*b[0].box);
      if (wanted.Overlapping(box).empty()) return;
      const auto borrows = [](const PublishedShard& each) {
        return each.publisher->offer().borrowed();
      };
      const bool sampled = std::ranges::any_of(a, borrows) || std::ranges::any_of(b, borrows);
      Overlap& overlap = overlaps.emplace_back(Overlap{&tensor[0].spec->name, box});
      for (const std::span<const PublishedShard> group : {a, b}) {
        for (const PublishedShard& each : group) {
          overlap.queries.emplace_back(each.publisher,
                                       queries.Add(*each.publisher, each.shard, box, sampled));
        }
      }
    });
  }
  FERRY_RETURN_IF_ERROR(queries.Run(wait_limit));
  for (const Overlap& overlap : overlaps)
    FERRY_RETURN_IF_ERROR(CheckChecksumsAgree(overlap, queries));
  return absl::OkStatus();
}

absl::Status CompareTiedTensors(const MemberContext& member, Sources& sources,
                                const std::vector<Target>& targets, const WaitLimit& wait_limit) {
  // Each target is followed by a tensor that is tied to it.
  std::vector<Target> pairs;
  std::vector<Piece> open;
  for (const Target& target : targets) {
    for (const TensorCatalog::Holdings* tied : target.tied_tensors) {
      if (target.shard.spec.box.volume() == 0) continue;
      open.push_back({static_cast<uint32_t>(pairs.size()), target.shard.spec.box});
      LocalShard uncast = target.shard;  // Checksums compare only within one dtype.
      uncast.spec.dtype = target.published_dtype;
      pairs.push_back({uncast, target.published});
      pairs.push_back({uncast, tied});
    }
  }
  const auto name_of = [&](uint32_t i) { return (*pairs[i].published)[0].spec->name; };

  // Each round settles what is open, or rules out a source.
  while (!open.empty()) {
    ChecksumQueries queries(member, sources);
    std::vector<std::pair<Piece, size_t>> cells;  // Each with the first of its two queries.
    std::vector<Piece> uncovered;
    const std::vector<Assignment> own = sources.Assign(pairs, std::exchange(open, {}), uncovered);
    // Each piece is a target of its own, so that the tied tensor's pieces lead back to it.
    std::vector<std::pair<const v1::Source*, const Piece*>> firsts;
    std::vector<Target> seconds;
    std::vector<Piece> needed;
    for (const Assignment& first : own) {
      for (const Piece& piece : first.pieces) {
        needed.push_back({static_cast<uint32_t>(firsts.size()), piece.box});
        firsts.emplace_back(&first.source, &piece);
        seconds.push_back(pairs[piece.target + 1]);
      }
    }
    std::vector<Assignment> of_tied;
    if (uncovered.empty()) {
      of_tied = sources.Assign(seconds, needed, uncovered);
      for (Piece& piece : uncovered) piece.target = firsts[piece.target].second->target + 1;
    }
    for (const Assignment& second : of_tied) {
      for (const Piece& cell : second.pieces) {
        const auto [source, piece] = firsts[cell.target];
        cells.emplace_back(Piece{piece->target, cell.box},
                           queries.Add(*source, piece->source_shard, cell.box, false));
        queries.Add(second.source, cell.source_shard, cell.box, false);
      }
    }
    if (!uncovered.empty()) {
      const std::string lacking =
          Quoted(name_of(uncovered[0].target)) + uncovered[0].box.ToString();
      return sources.complete() && sources.failures() == 0
                 ? absl::NotFoundError("no published shards cover " + lacking)
                 : WithContext("no other source has " + lacking, sources.Loss());
    }
    FERRY_RETURN_IF_ERROR(queries.Run(wait_limit));
    for (const auto& [cell, query] : cells) {
      if (!queries.result(query) || !queries.result(query + 1)) {
        open.push_back(cell);
      } else if (queries.result(query) != queries.result(query + 1)) {
        return TieError(name_of(cell.target), name_of(cell.target + 1));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
